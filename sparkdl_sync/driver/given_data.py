"""Finds or makes the dataset that a run trains on, from whatever kind of data was given."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from sparkdl_sync.columns.declared import Declared, column_of
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.console import say, some
from sparkdl_sync.dataset import foreign
from sparkdl_sync.dataset.manifest import Manifest, is_dataset, read_manifest
from sparkdl_sync.driver import given_tables, own_copies
from sparkdl_sync.driver.given_tables import GetExecutors
from sparkdl_sync.driver.table_copies import GivenData, copy_table
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes import init_from
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.runs import identity, lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.sources import image_columns
from sparkdl_sync.sources.layouts import parquet
from sparkdl_sync.sources.layouts.labels import Hints
from sparkdl_sync.sources.survey import survey
from sparkdl_sync.storage import Location, locate


def resolve_data(
    config: RunConfig,
    given: GivenData,
    run: RunFolder,
    stack: contextlib.ExitStack,
    master: str | None,
    workers: int | None,
) -> tuple[RunConfig, Location]:
    """Give the settings, with the data's columns named, and the dataset to train on.

    Any Spark that this starts lasts as long as `stack`, so that training need not start another.
    """
    place = None if given_tables.is_frame(given.data) else locate(given.data)
    if place and is_dataset(place):
        return _for_dataset(config, given, place, run), place
    executors = given_tables.lazy_executors(stack, master, workers)
    if recipe_of(config).reads_images and are_images_with_classes(config, given, executors):
        return _for_images(config, given, place, run, executors)
    reading = init_from.for_reading(config, _label_of(config, given) or "label", run)
    with _writing(run):
        return config, copy_table(reading, given, run.data, executors, own_copies.recorded_copy(run))


def _for_images(
    config: RunConfig, given: GivenData, place: Location | None, run: RunFolder, executors: GetExecutors
) -> tuple[RunConfig, Location]:
    """Copy images into the run, unless they can be read where they lie. `place` is None for a DataFrame."""
    with_columns = _with_image_columns(config, given)
    hints = Hints(image_column=with_columns.data.image_column, label_column=with_columns.data.label_column)
    kind = place and given_tables.format_of(place)
    if place is None or kind in ("json", "orc"):
        with _writing(run):
            frame = given_tables.frame_of(given_tables.open_table(given.data, (), executors), executors)
            return with_columns, own_copies.copy_frame(frame, hints, run)
    assert not isinstance(given.features, Mapping)
    assert not isinstance(given.label, Declared)
    copy = own_copies.place_of_copy(place, given.features, given.label, run)
    if not place.exists():  # It may be a brace pattern.
        if is_dataset(copy):
            say(f"{place} is gone, so this run uses the copy of its images that it made when it was first started.")
            return config, copy
        if recorded := own_copies.recorded_copy(run):
            raise UsageError(f"There is nothing at {place}.{place.suggestion()} {own_copies.way_to_finish(recorded)}")
    elif kind != "parquet" and recipe_of(config).copies_images:
        with _writing(run):
            own_copies.copy_source(place, hints, copy, run, executors())
        return config, copy
    # If they cannot be read there, opening them says why.
    return with_columns, place


def _for_dataset(config: RunConfig, given: GivenData, dataset: Location, run: RunFolder) -> RunConfig:
    manifest = read_manifest(dataset)
    schema = manifest.schema
    is_own_copy = dataset.parent == run.data and run.is_started()
    # A copy of images has its own names for the columns that it was made from.
    is_settled = (is_own_copy and schema.is_image_classes) or identity.keeps_former_defaults(run)
    if not is_settled and (unmet := next(unmet_by(manifest, config, given), None)):
        raise UsageError(
            f"{dataset} is already prepared, {unmet}. Leave that out, or give the data that the dataset was made from."
        )
    if is_own_copy:
        chosen = run.config().data
        return _with_settings(config, image_column=chosen.image_column, label_column=chosen.label_column)
    if schema.has_ids or given.val_data is not None:
        return _with_image_columns(config, given)
    if isinstance(given.features, Mapping) and list(given.features) != [feature.name for feature in schema.features]:
        names = some([feature.name for feature in schema.features])
        raise UsageError(f"{dataset} is already prepared, with features that are called {names}. Leave features out.")
    return config


def unmet_by(manifest: Manifest, config: RunConfig, given: GivenData) -> Iterator[str]:
    """Say what a call asks of a dataset's columns and of its split that they are not."""
    schema = manifest.schema
    holdout = manifest.holdout
    if config.split.column:
        split = config.split
        wanted_rule = ("time" if split.time else "group", str(split.column).casefold(), split.fraction)
        if (
            not holdout
            or not holdout.column
            or (holdout.by, holdout.column.source.casefold(), holdout.fraction) != wanted_rule
        ):
            yield f"with another split than this call's by {split.column}"
    data = config.data
    label = schema.label
    listed = given.features or data.features or filter(None, [data.image_column])
    features = list(map(column_of, listed.values() if isinstance(listed, Mapping) else listed))
    choices: dict[str, tuple[Sequence[object], Sequence[object]]] = {
        "label": ([_label_of(config, given)], [label and label.source]),
        "weight": ([given.weight or data.weight_column], [schema.weight and schema.weight.source]),
        "features": (features, [source for feature in schema.features for source in feature.sources]),
        "label_separator": ([data.label_separator], [getattr(label, "separator", None)]),
        "task": ([data.task != "auto" and data.task], ["classification" if schema.classes else "regression"]),
    }
    for what, (asked, stored) in choices.items():
        wanted, held = ([str(name).casefold() for name in names if name] for names in (asked, stored))
        is_order_free = schema.layout != "joined"
        if wanted and wanted != held and not (is_order_free and set(wanted) == set(held)):
            yield f"with {f'the {what} {some(held)}' if held else f'no {what}'}, and this call asks for {some(wanted)}"
    categories = {feature.source.casefold() for feature in schema.features if feature.kind == "category"}
    if others := [name for name in data.categories if name.casefold() not in categories]:
        yield f"with no category {some(others)}, which data.categories asks for"


def _label_of(config: RunConfig, given: GivenData) -> str | None:
    return column_of(given.label) if given.label else config.data.label_column


def are_images_with_classes(config: RunConfig, given: GivenData, executors: GetExecutors) -> bool:
    """Tell whether the data is a source of `prepare`, which skips unreadable images and keeps a source's own splits."""
    data = config.data
    has_more = given.weight or data.weight_column or data.label_separator or isinstance(given.label, Declared)
    if isinstance(given.features, Mapping) or has_more or config.split.column:
        return False
    features = list(given.features or ())
    kind = "frame" if given_tables.is_frame(given.data) else given_tables.format_of(locate(given.data))
    if kind == "csv":
        return not _names_numbers(given, features, executors)
    if kind is None:
        return not (features and given_tables.may_be_in_catalog(given.data))
    if kind == "parquet":
        listing = foreign.list_on_driver(locate(given.data))
        schema = parquet.read_schema(listing, *parquet.current_files(listing))
    else:
        schema = given_tables.open_table(given.data, (), executors).partitions.schema
    label = given.label or data.label_column
    usual = given.needs.usual_label
    is_labelled = bool(label) or usual == "needed" or (usual == "optional" and "label" in map(str.lower, schema.names))
    is_nested = any(pa.types.is_nested(field.type) for field in schema if field.name == (label or "label"))
    return is_labelled and not is_nested and not image_columns.number_columns(schema, features)


def _names_numbers(given: GivenData, features: list[str], executors: GetExecutors) -> bool:
    """Tell a CSV file of numbers from a list of images."""
    if len(features) != 1 or features[0].lower() in image_columns.PATH_COLUMNS:
        return len(features) > 1
    with contextlib.suppress(UsageError):
        table = given_tables.open_table(given.data, features, executors)
        return not survey(table, None, features)[features[0]].words
    return False


def _writing(run: RunFolder) -> contextlib.AbstractContextManager[None]:
    """Check that this command may write a dataset in the run's folder, and give the block in which to."""
    run.require_usable()
    run.root.require_writable()
    lease.require_free(run.leases)
    return run.writing()


def _with_image_columns(config: RunConfig, given: GivenData) -> RunConfig:
    if isinstance(given.features, Mapping):
        raise UsageError("A dict of features is for a table, and the data is a prepared dataset. Leave it out.")
    if isinstance(given.label, Declared):
        raise UsageError(f"sds.{type(given.label).__name__} is for a table, and the data is a prepared dataset.")
    if given.val_data is not None:
        raise UsageError("val_data is for tables. For images, use a val folder or a column called split.")
    if given.features:
        config = _with_settings(config, image_column=next(iter(given.features)))
    if given.label:
        config = _with_settings(config, label_column=given.label)
    return config


def _with_settings(config: RunConfig, **data_settings: str | None) -> RunConfig:
    return validate(flatten(config.model_dump(exclude_unset=True)) | flatten({"data": data_settings}))
