"""Finds or makes the dataset that a run trains on, from whatever kind of data was given."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import pyarrow as pa

from sparkdl_sync.config.features import Image, Source, column_of
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.console import say
from sparkdl_sync.dataset.manifest import is_dataset
from sparkdl_sync.driver import data_kinds as kinds
from sparkdl_sync.driver import given_tables, own_copies
from sparkdl_sync.driver.given_tables import Wanted
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs import lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.sources import image_columns
from sparkdl_sync.sources.layouts.found import Hints
from sparkdl_sync.storage import Location, locate

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from sparkdl_sync.cluster.spark.executors import Executors


class GivenData(NamedTuple):
    """The arguments of `fit` that say what to train on. `data` and `val_data` are paths or DataFrames."""

    data: Any
    val_data: Any = None
    features: Sequence[str] | Mapping[str, Source] | None = None
    label: str | None = None
    weight: str | None = None
    # What is known of a user's model: the arguments that its `forward` needs, and whether it looks up ids.
    model_arguments: Sequence[str] = ()
    model_has_embeddings: bool = False
    has_step: bool = False
    # Without `label`: whether a column called label is needed, taken if it is there, or left alone.
    usual_label: Literal["needed", "optional", "unused"] = "needed"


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

    def executors_for_writing() -> Executors:
        """Check that the run's folder may be written, and only then import Spark, which is slow."""
        _require_room(run)
        from sparkdl_sync.cluster.spark.executors import Executors

        return Executors(stack, master, [], workers or 1)

    tables = _Tables(config, given, run, functools.cache(executors_for_writing))
    is_dataset_path = not kinds.is_dataframe(given.data) and is_dataset(locate(given.data))
    if config.domain != "images" and not is_dataset_path:
        return config, tables.typed(given_tables.wanted_by_recipe(config, given.features, given.label, given.weight))
    if isinstance(given.features, Mapping) and not is_dataset_path:
        return config, tables.of_dict(given.features)

    kind = kinds.classify(given.data, list(given.features or ()), run)
    if isinstance(kind, kinds.OwnCopy):
        # The copy's columns are chosen already, so the arguments that chose them may stay in the user's call.
        chosen = run.config().data
        return _with_settings(config, image_column=chosen.image_column, label_column=chosen.label_column), kind.location
    if isinstance(kind, kinds.NumberFrame | kinds.NumberParquet):
        return config, tables.of_numbers(kind.features)
    if isinstance(kind, kinds.ImageSource) and len(given.features or ()) > 1 and given_tables.is_csv(kind.location):
        return config, tables.of_numbers(list(given.features or ()))
    if tables.have_more_than_a_class(kind):
        if isinstance(kind, kinds.Prepared):
            raise UsageError(
                f"{given.data} has one class for each image, and no weights. Give the table that has them."
            )
        return config, tables.of_images()

    with_columns = _with_image_columns(config, given)
    hints = Hints(image_column=with_columns.data.image_column, label_column=with_columns.data.label_column)
    match kind:
        case kinds.ImageFrame(frame):
            _require_room(run)
            with run.writing():
                return with_columns, own_copies.copy_frame(frame, hints, run)
        case kinds.ImageSource(source) if config.is_pretrained or config.is_custom:
            copy = _place_of_copy(source, given, run)
            executors = executors_for_writing()
            with run.writing():
                own_copies.copy_source(source, hints, copy, run, executors)
            return config, copy
        case kinds.Absent(source) if copy_left := _copy_of_absent(source, given, run):
            return config, copy_left
        case _:
            # It is read where it lies. If it cannot be, opening it says why.
            return with_columns, kind.location


class _Tables:
    """Writes a table as the dataset that its features need."""

    def __init__(self, config: RunConfig, given: GivenData, run: RunFolder, executors: Callable[[], Executors]) -> None:
        self._config = config
        self._given = given
        self._run = run
        self._executors = executors
        self._named_label = given.label or config.data.label_column
        self._weight = given.weight or config.data.weight_column

    @functools.cached_property
    def _frames(self) -> tuple[DataFrame, DataFrame | None]:
        _require_room(self._run)
        known = self._known_column
        frame = given_tables.open_table(self._given.data, known, self._executors)
        if self._given.val_data is None:
            return frame, None
        return frame, given_tables.open_table(self._given.val_data, known, self._executors)

    @property
    def _known_column(self) -> str:
        """A column that is sure to be in the header of a CSV file."""
        features = self._given.features or ()
        first = next(iter(features.values() if isinstance(features, Mapping) else features), None)
        return self._named_label or (column_of(first) if first and self._given.usual_label != "needed" else "label")

    @property
    def _label(self) -> str | None:
        usual = self._given.usual_label
        if self._named_label or usual == "needed":
            return self._named_label or "label"
        return "label" if usual == "optional" and given_tables.has_column(self._frames[0], "label") else None

    def typed(self, wanted: Wanted) -> Location:
        """Write a typed dataset."""
        images = [source.column for source in wanted.features.values() if isinstance(source, Image)]
        frame, val_frame = self._frames
        frame = given_tables.with_image_paths(frame, self._given.data, images)
        if val_frame is not None:
            val_frame = given_tables.with_image_paths(val_frame, self._given.val_data, images)
        with self._run.writing():
            return given_tables.write_typed(self._config, wanted, frame, val_frame, self._run.data)

    def of_dict(self, features: Mapping[str, Source]) -> Location:
        """Write the dataset for a dict of features."""
        is_one_image = [type(source) for source in features.values()] == [Image]
        if not self._config.is_custom and not is_one_image:
            raise UsageError("This recipe trains on images alone. For a dict of features, give a model of your own.")
        return self.typed(Wanted("named" if self._config.is_custom else "single", features, self._label, self._weight))

    def of_numbers(self, features: Sequence[str]) -> Location:
        """Write the dataset for a list of numeric columns."""
        if not self._config.is_custom:
            raise UsageError("This recipe trains on images. For columns of numbers, use tabular or your own model.")
        frame, val_frame = self._frames
        from sparkdl_sync.cluster.spark.tables import write_table
        from sparkdl_sync.cluster.spark.typed import routing

        by_name: dict[str, Source] = {name: name for name in features}
        if len(self._given.model_arguments) > 1:
            return self.of_dict(by_name)
        record = _record_of(self._run)
        has_begun_dense = record and locate(record["dataset"]).name.startswith("table-")
        if (
            self._given.has_step
            or self._label is None
            or self._weight
            or self._config.data.label_separator
            or routing.has_typed_label(frame, self._named_label or "label")
            or routing.has_nested_arrays(frame, features)
            or (not has_begun_dense and routing.has_long_vectors(frame, features))
        ):
            return self.typed(Wanted("joined", by_name, self._label, self._weight))
        with self._run.writing():
            return write_table(
                frame,
                val_frame,
                features,
                self._given.label or "label",
                self._config.seed,
                self._run.data,
                record.get("fingerprint"),
                has_embeddings=self._given.model_has_embeddings,
            )

    def have_more_than_a_class(self, kind: kinds.DataKind) -> bool:
        """Tell whether images have weights, several labels each or none, which only a typed dataset holds."""
        if self._weight or self._config.data.label_separator:
            return True
        if not isinstance(kind, kinds.ImageFrame | kinds.ImageParquet):
            return False
        schema = kinds.schema_of(kind)
        label = self._label
        return label is None or (label in schema.names and bool(pa.types.is_nested(schema.field(label).type)))

    def of_images(self) -> Location:
        """Write a typed dataset of images alone."""
        schema = kinds.schema_of(kinds.ImageFrame(self._frames[0]))
        named = next(iter(self._given.features or ()), None) or self._config.data.image_column
        column = named or image_columns.image_column(schema, "the table", "data.image_column")
        return self.typed(Wanted("single", {"image": Image(column)}, self._label, self._weight))


def _require_room(run: RunFolder) -> None:
    """Check that this command may write a dataset in the run's folder."""
    run.require_usable()
    run.root.require_writable()
    lease.require_free(run.leases)


def _with_image_columns(config: RunConfig, given: GivenData) -> RunConfig:
    if given.val_data is not None:
        raise UsageError("val_data is for tables. For images, use a val folder or a column called split.")
    if given.features:
        config = _with_settings(config, image_column=next(iter(given.features)))
    if given.label:
        config = _with_settings(config, label_column=given.label)
    return config


def _with_settings(config: RunConfig, **data_settings: str | None) -> RunConfig:
    return validate(flatten(config.model_dump(exclude_unset=True)) | flatten({"data": data_settings}))


def _record_of(run: RunFolder) -> dict[str, Any]:
    """Give the `dataset` and the `fingerprint` that a run was started with, or nothing for a new run."""
    file = run.root / "run.json"
    return file.read_json() if run.is_started() and file.exists() else {}


def _place_of_copy(source: Location, given: GivenData, run: RunFolder) -> Location:
    assert not isinstance(given.features, Mapping)
    return own_copies.place_of_copy(source, given.features, given.label, run)


def _copy_of_absent(source: Location, given: GivenData, run: RunFolder) -> Location | None:
    """Give the run's copy of a source that has vanished. A copy that only may be of it is named in an error."""
    copy = _place_of_copy(source, given, run)
    if is_dataset(copy):
        say(f"{source} is gone, so this run uses the copy of its images that it made when it was first started.")
        return copy
    recorded = _record_of(run).get("dataset")
    if recorded and locate(recorded).parent == run.data:
        way_on = own_copies.way_to_finish(locate(recorded))
        raise UsageError(f"There is nothing at {source}.{source.suggestion()} {way_on}")
    return None
