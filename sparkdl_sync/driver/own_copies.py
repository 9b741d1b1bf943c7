"""Makes the dataset that a run keeps in its own folder, when it is given images that are not yet prepared."""

from __future__ import annotations

import contextlib
import hashlib
import uuid
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from sparkdl_sync.console import say
from sparkdl_sync.dataset.manifest import is_dataset, read_manifest
from sparkdl_sync.dataset.writing.preparation import Options
from sparkdl_sync.dataset.writing.source_changes import change_in, listing_digest, options_of
from sparkdl_sync.driver.preparation import check_prepare, prepare
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.migrations import runs
from sparkdl_sync.runs import identity
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.sources.index.tree import Mapper
from sparkdl_sync.sources.layouts.labels import Hints
from sparkdl_sync.storage import Location, locate

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from sparkdl_sync.cluster.spark.executors import Executors


def place_of_copy(source: Location, features: Sequence[str] | None, label: str | None, run: RunFolder) -> Location:
    """Give the place of a run's copy of a source. Stored runs depend on every character of the text that is hashed."""
    key = f"({str(source)!a}, Columns(features={features!a}, label={label!a}))"
    return run.data / f"images-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


def copy_source(source: Location, hints: Hints, copy: Location, run: RunFolder, executors: Executors) -> None:
    """Make sure that `copy` holds a source's images. Once the run has trained, a source that changed is refused."""
    if is_dataset(copy) and identity.has_begun(run):
        _require_unchanged(source, hints, copy, run, executors.map)
        return
    check_prepare(source, copy, Options(), hints, "pyarrow", overwrite=True)
    # The listing is taken before the images are read, so that a change in between is seen the next time.
    with _scratch(run) as work:
        listing = listing_digest(source, hints, work, executors.map)
    if not is_dataset(copy) or listing != _recorded_listing(copy):
        executors.keep_running()
        _listing_file(copy).remove()
        prepare(source, copy, Options(), hints, overwrite=True)
        _record_listing(copy, listing)


def copy_frame(frame: DataFrame, hints: Hints, run: RunFolder) -> Location:
    """Write a DataFrame's images as a dataset that is named after its content, and give its place."""
    from sparkdl_sync.cluster.spark.dataframes import columns_of

    # An unclear column is refused here, in the words of `fit` and not those of `prepare`.
    columns_of(frame, hints, ("features=, which also takes numbers", "label="))
    new = run.data / f"new-{uuid.uuid4().hex[:8]}"
    begun_on = recorded_copy(run) if identity.has_begun(run) else None
    manifest = prepare(frame, new, options_of(read_manifest(begun_on)) if begun_on else Options(), hints)
    copy = run.data / f"images-{manifest.fingerprint[:16]}"
    if is_dataset(copy):
        new.remove()
    else:
        new.rename(copy)
    return copy


def recorded_copy(run: RunFolder) -> Location | None:
    """Give the copy that a run was started with, if it made one that is still there. The run may have been moved."""
    if not run.is_started() or not (run.root / "run.json").exists():
        return None
    recorded = locate(runs.read(run.root)["dataset"])
    copy = run.data / recorded.name
    return copy if recorded.parent.name == run.data.name and is_dataset(copy) else None


def way_to_finish(copy: Location) -> str:
    """Say how to finish a run whose source has changed or gone."""
    return f"To go on with the rows that the run began with, give its own copy as the data: {copy}"


def _require_unchanged(source: Location, hints: Hints, copy: Location, run: RunFolder, mapper: Mapper) -> None:
    """Refuse a source that no longer gives the run's copy. Its images are read only if its listing has changed."""
    try:
        with _scratch(run) as work:
            listing = listing_digest(source, hints, work, mapper)
            if listing == _recorded_listing(copy):
                return
            say(f"Comparing {source} with the images that this run began with.")
            change = change_in(source, hints, read_manifest(copy), work, mapper)
    except UsageError as error:
        raise UsageError(f"{error}\n{way_to_finish(copy)}") from None
    if change:
        raise UsageError(
            f"{source} has changed since {run.root} was started: {change}.\n"
            f"To train on it as it is now, give a new run folder.\n{way_to_finish(copy)}"
        )
    _record_listing(copy, listing)


def _listing_file(copy: Location) -> Location:
    return copy.parent / f"{copy.name}.source.json"


def _recorded_listing(copy: Location) -> str | None:
    """Give the digest of the listing that the source last had. None means that its images must be compared."""
    file = _listing_file(copy)
    return file.read_json().get("listing") if file.exists() else None


def _record_listing(copy: Location, listing: str) -> None:
    _listing_file(copy).write_json({"listing": listing})


@contextlib.contextmanager
def _scratch(run: RunFolder) -> Iterator[Location]:
    folder = run.data / f"check-{uuid.uuid4().hex[:8]}"
    try:
        yield folder
    finally:
        folder.remove()
