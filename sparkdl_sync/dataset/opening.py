"""Opens whatever can be trained on: a dataset of ours, or Parquet that something else wrote."""

from __future__ import annotations

from sparkdl_sync.config.schema import Data
from sparkdl_sync.dataset import integrity, versions
from sparkdl_sync.dataset.manifest import Manifest, is_dataset, read_manifest
from sparkdl_sync.formats.migrations import runs
from sparkdl_sync.runs import identity
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location


def open_dataset(
    dataset: Location, columns: Data | None = None, run: RunFolder | None = None
) -> tuple[Location, Manifest]:
    """Give the folder that holds a dataset, and a manifest by which readers can tell that a file has changed.

    The version, and any rows that have to be held out, are those that `run` began with.
    """
    if not is_dataset(dataset) and dataset.exists() and not is_dataset(dataset.parent):
        from sparkdl_sync.dataset import foreign  # Slow to import.

        columns = columns or Data()
        is_former = run is not None and identity.keeps_former_defaults(run)
        if described := foreign.describe(dataset, columns.image_column, columns.label_column, former_split=is_former):
            return described
    manifest = read_manifest(dataset)
    if run is not None and manifest.version > 1 and identity.has_begun(run):
        manifest = versions.with_fingerprint(dataset, manifest, runs.read(run.root)["fingerprint"])
    return dataset, integrity.stamped(dataset, manifest)
