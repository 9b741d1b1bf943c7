"""Makes a run a dataset of its own, from folders, a DataFrame or a table."""

from __future__ import annotations

import contextlib
import hashlib
import uuid
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sparkdl_sync.api.datasets import check_prepare, prepare
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.console import say
from sparkdl_sync.data.dataset.manifest import is_dataset, read_manifest
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs import lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location, locate

if TYPE_CHECKING:
    from sparkdl_sync.data.ingest.layouts.found import Hints


class Columns(NamedTuple):
    features: Sequence[str] | None = None
    label: str | None = None


def resolved(
    config: RunConfig,
    data: Any,
    val_data: Any,
    columns: Columns,
    run: RunFolder,
    stack: contextlib.ExitStack,
    master: str | None,
    workers: int | None,
) -> tuple[RunConfig, Location]:
    """Give the dataset to train on, and the settings with its columns named.

    Any Spark that this starts lasts as long as `stack`, so that training need not start another.
    """
    is_frame = hasattr(type(data), "mapInArrow")
    if not is_frame:
        source = locate(data)
        if source.parent == run.data and is_dataset(source) and run.is_started():
            return _with_columns_of_run(config, run), source
        if not source.exists():
            return _without_source(config, source, val_data, columns, run)
        if is_dataset(source) or not (config.is_pretrained or config.is_custom):
            return _with_columns(config, columns, val_data), source
    run.require_usable()
    run.root.require_writable()
    lease.require_free(run.leases)

    from sparkdl_sync.cluster.spark.ingest import Executors
    from sparkdl_sync.data.dataset.foreign import listed
    from sparkdl_sync.data.ingest.layouts.parquet import data_files

    executors = Executors(stack, master, [], workers or 1)
    if is_frame:
        frame = data
    else:
        tree = listed(source)
        if len(data_files(tree)) <= len(tree.images()):
            return _with_columns(config, Columns(), val_data), _from_source(source, columns, config, run, executors)
        frame = executors.read_parquet(source, tree)
    features = columns.features or (["features"] if "features" in frame.columns else None)
    if features is None or (len(features) == 1 and _holds_images(frame, features[0])):
        config = _with_columns(config, columns, val_data)
        return config, _from_images(frame, config, run) if is_frame else source
    if not config.is_custom:
        raise UsageError("The recipes train on images. For columns of numbers, give a model of your own.")

    from sparkdl_sync.cluster.spark.tables import write_table

    held_out = (
        val_data
        if val_data is None or hasattr(type(val_data), "mapInArrow")
        else executors.read_parquet(locate(val_data))
    )
    recorded = _record_of(run).get("fingerprint")
    return config, write_table(frame, held_out, features, columns.label or "label", config.seed, run.data, recorded)


def _with_columns(config: RunConfig, columns: Columns, val_data: Any) -> RunConfig:
    if val_data is not None:
        raise UsageError("val_data is for columns of numbers. For images, use a val folder or a column called split.")
    named = {"data.image_column": columns.features and columns.features[0], "data.label_column": columns.label}
    return validate(flatten(config.model_dump(exclude_unset=True)) | {k: v for k, v in named.items() if v})


def _with_columns_of_run(config: RunConfig, run: RunFolder) -> RunConfig:
    """The run's own copy has had its columns chosen already, so the arguments that chose them may stay."""
    chosen = run.config().data
    named = {"data.image_column": chosen.image_column, "data.label_column": chosen.label_column}
    return validate(flatten(config.model_dump(exclude_unset=True)) | named)


def _record_of(run: RunFolder) -> dict[str, Any]:
    """Give the `dataset` and the `fingerprint` that a run was started with, or nothing for a new run."""
    file = run.root / "run.json"
    return file.read_json() if run.is_started() and file.exists() else {}


def _without_source(
    config: RunConfig, source: Location, val_data: Any, columns: Columns, run: RunFolder
) -> tuple[RunConfig, Location]:
    """Go on with the run's copy of a source that has vanished, or name a copy that may be of it."""
    copy = _copy_of(source, columns, run)
    if is_dataset(copy):
        say(f"{source} is gone, so this run uses the copy of its images that it made when it was first started.")
        return _with_columns(config, Columns(), val_data), copy
    recorded = _record_of(run).get("dataset")
    if recorded and locate(recorded).parent == run.data:
        raise UsageError(f"There is nothing at {source}.{source.suggestion()} {_way_to_finish(locate(recorded))}")
    return _with_columns(config, columns, val_data), source


def _way_to_finish(copy: Location) -> str:
    return f"To go on with the rows that the run began with, give its own copy as the data: {copy}"


def _holds_images(frame: Any, name: str) -> bool:
    from sparkdl_sync.cluster.spark.dataframes import arrow_schema
    from sparkdl_sync.data.dataset.image_columns import PATH_COLUMNS, holds_images, require_column

    kind = arrow_schema(frame).field(require_column(name, frame.columns, "The DataFrame")).type
    return holds_images(kind) or (str(kind).endswith("string") and name.lower() in PATH_COLUMNS)


def _copy_of(source: Location, columns: Columns, run: RunFolder) -> Location:
    """Give the place of a run's copy of a source. Stored runs depend on this name, and so on the repr of Columns."""
    return run.data / f"images-{hashlib.sha256(ascii((str(source), columns)).encode()).hexdigest()[:16]}"


def _from_source(source: Location, columns: Columns, config: RunConfig, run: RunFolder, executors: Any) -> Location:
    """Give the run's copy of a source. If the source changes, the copy is made again unless the run has trained."""
    from sparkdl_sync.data.ingest.layouts.found import Hints
    from sparkdl_sync.data.ingest.preparation import Options
    from sparkdl_sync.data.ingest.source_changes import listing_digest

    copy = _copy_of(source, columns, run)
    image = columns.features[0] if columns.features else config.data.image_column
    label = columns.label or config.data.label_column
    hints = Hints(image_column=image, label_column=label)
    if is_dataset(copy) and _has_trained(run):
        _require_unchanged(source, hints, copy, run, executors)
        return copy
    check_prepare(source, copy, Options(), hints, "pyarrow", overwrite=True)
    # The listing is taken before the images are read, so that a change in between is seen the next time.
    with _scratch(run) as work:
        listing = listing_digest(source, hints, work, executors.map)
    if not is_dataset(copy) or listing != _recorded_listing(copy):
        executors.keep_running()
        _listing_file(copy).remove()
        prepare(str(source), str(copy), image_column=image, label_column=label, overwrite=True)
        _record_listing(copy, listing)
    return copy


def _require_unchanged(source: Location, hints: Hints, copy: Location, run: RunFolder, executors: Any) -> None:
    """Refuse a source that no longer gives the run's copy. Its images are read only if its listing has changed."""
    from sparkdl_sync.data.ingest.source_changes import change_in, listing_digest

    try:
        with _scratch(run) as work:
            listing = listing_digest(source, hints, work, executors.map)
            if listing == _recorded_listing(copy):
                return
            say(f"Comparing {source} with the images that this run began with.")
            change = change_in(source, hints, read_manifest(copy), work, executors.map)
    except UsageError as error:
        raise UsageError(f"{error}\n{_way_to_finish(copy)}") from None
    if change:
        raise UsageError(
            f"{source} has changed since {run.root} was started: {change}.\n"
            f"To train on it as it is now, give a new run folder.\n{_way_to_finish(copy)}"
        )
    _record_listing(copy, listing)


def _listing_file(copy: Location) -> Location:
    return copy.parent / f"{copy.name}.source.json"


def _recorded_listing(copy: Location) -> str | None:
    """Give the digest of the listing that the source last had. The first release recorded none."""
    file = _listing_file(copy)
    return file.read_json().get("listing") if file.exists() else None


def _record_listing(copy: Location, listing: str) -> None:
    _listing_file(copy).write_json({"listing": listing})


def _has_trained(run: RunFolder) -> bool:
    return run.is_started() and (bool(run.checkpoints.steps()) or run.status()["state"] == "succeeded")


@contextlib.contextmanager
def _scratch(run: RunFolder) -> Iterator[Location]:
    folder = run.data / f"check-{uuid.uuid4().hex[:8]}"
    try:
        yield folder
    finally:
        folder.remove()


def _from_images(frame: Any, config: RunConfig, run: RunFolder) -> Location:
    new = run.data / f"new-{uuid.uuid4().hex[:8]}"
    try:
        made = prepare(frame, str(new), image_column=config.data.image_column, label_column=config.data.label_column)
    except UsageError as error:
        if str(error).startswith("Cannot tell which column"):
            fix = (
                str(error)
                .replace("image_column=", "features=, which also takes numbers")
                .replace("label_column=", "label=")
            )
            raise UsageError(fix) from None
        raise
    dataset = run.data / f"images-{made.fingerprint[:16]}"
    new.remove() if is_dataset(dataset) else new.rename(dataset)
    return dataset
