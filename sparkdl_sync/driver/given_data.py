"""Finds or makes the dataset that a run trains on, from whatever kind of data was given."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.console import say
from sparkdl_sync.data.dataset.manifest import is_dataset
from sparkdl_sync.data.ingest.layouts.found import Hints
from sparkdl_sync.driver import data_kinds as kinds
from sparkdl_sync.driver import own_copies
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs import lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location, locate

if TYPE_CHECKING:
    from sparkdl_sync.cluster.spark.executors import Executors


class GivenData(NamedTuple):
    """The arguments of `fit` that say what to train on. `data` and `val_data` are paths or DataFrames."""

    data: Any
    val_data: Any = None
    features: Sequence[str] | None = None
    label: str | None = None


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

    kind = kinds.classify(given.data, given.features, run)
    if isinstance(kind, kinds.OwnCopy):
        # The copy's columns are chosen already, so the arguments that chose them may stay in the user's call.
        chosen = run.config().data
        return _with_settings(config, image_column=chosen.image_column, label_column=chosen.label_column), kind.location

    if isinstance(kind, kinds.NumberFrame | kinds.NumberParquet):
        if not config.is_custom:
            raise UsageError("The recipes train on images. For columns of numbers, give a model of your own.")
        executors = executors_for_writing()
        from sparkdl_sync.cluster.spark.tables import write_table

        if isinstance(kind, kinds.NumberFrame):
            frame = kind.frame
        else:
            frame = executors.read_parquet(kind.location, kind.listing)
        val_frame = given.val_data
        if val_frame is not None and not kinds.is_dataframe(val_frame):
            val_frame = executors.read_parquet(locate(val_frame))
        label = given.label or "label"
        recorded = _record_of(run).get("fingerprint")
        return config, write_table(frame, val_frame, kind.features, label, config.seed, run.data, recorded)

    with_columns = _with_image_columns(config, given)
    hints = Hints(image_column=with_columns.data.image_column, label_column=with_columns.data.label_column)
    match kind:
        case kinds.ImageFrame(frame):
            _require_room(run)
            return with_columns, own_copies.copy_frame(frame, hints, run)
        case kinds.ImageSource(source) if config.is_pretrained or config.is_custom:
            copy = own_copies.place_of_copy(source, given.features, given.label, run)
            own_copies.copy_source(source, hints, copy, run, executors_for_writing())
            return config, copy
        case kinds.Absent(source) if copy_left := _copy_of_absent(source, given, run):
            return config, copy_left
        case _:
            # It is read where it lies. If it cannot be, opening it says why.
            return with_columns, kind.location


def _require_room(run: RunFolder) -> None:
    """Check that this command may write a dataset in the run's folder."""
    run.require_usable()
    run.root.require_writable()
    lease.require_free(run.leases)


def _with_image_columns(config: RunConfig, given: GivenData) -> RunConfig:
    if given.val_data is not None:
        raise UsageError("val_data is for columns of numbers. For images, use a val folder or a column called split.")
    if given.features:
        config = _with_settings(config, image_column=given.features[0])
    if given.label:
        config = _with_settings(config, label_column=given.label)
    return config


def _with_settings(config: RunConfig, **data_settings: str | None) -> RunConfig:
    return validate(flatten(config.model_dump(exclude_unset=True)) | flatten({"data": data_settings}))


def _record_of(run: RunFolder) -> dict[str, Any]:
    """Give the `dataset` and the `fingerprint` that a run was started with, or nothing for a new run."""
    file = run.root / "run.json"
    return file.read_json() if run.is_started() and file.exists() else {}


def _copy_of_absent(source: Location, given: GivenData, run: RunFolder) -> Location | None:
    """Give the run's copy of a source that has vanished. A copy that only may be of it is named in an error."""
    copy = own_copies.place_of_copy(source, given.features, given.label, run)
    if is_dataset(copy):
        say(f"{source} is gone, so this run uses the copy of its images that it made when it was first started.")
        return copy
    recorded = _record_of(run).get("dataset")
    if recorded and locate(recorded).parent == run.data:
        way_on = own_copies.way_to_finish(locate(recorded))
        raise UsageError(f"There is nothing at {source}.{source.suggestion()} {way_on}")
    return None
