"""Recognises the files of a dataset that `prepare` wrote."""

from __future__ import annotations

import re

from sparkdl_sync.dataset.manifest import DUPLICATES, MANIFEST, SKIPPED, read_manifest
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.replacing import Output, OwnPaths, head

# Every path that a dataset can have.
DATASET_PATH = re.compile(
    r"_manifest\.json|_skipped\.jsonl|_duplicates\.jsonl"
    r"|(train|val|test)/(part-\d{5,}\.parquet|_common_metadata|_metadata)?"
)
_MANIFEST_START = re.compile(rb'\{\s*"format_version":\s*\d+,\s*"fingerprint":')


def is_own_dataset(folder: Location) -> bool:
    """Tell whether `prepare` wrote a dataset here. The folder may hold other files too."""
    return _own_paths(folder) is not None


def _own_paths(dataset: Location) -> OwnPaths | None:
    """Give the test for the paths that the manifest lists.

    A manifest that begins like ours and is damaged further on still shows that the usual names are ours.
    """
    info = (dataset / MANIFEST).info()
    if info is None or info.is_dir:
        return None
    try:
        manifest = read_manifest(dataset)
    except UsageError:
        return DATASET_PATH.fullmatch if _MANIFEST_START.match(head(dataset / MANIFEST, 100)) else None
    paths = {MANIFEST}
    if manifest.skipped:
        paths.add(SKIPPED)
    if manifest.duplicates:
        paths.add(DUPLICATES)
    for name, split in manifest.splits.items():
        paths |= {f"{name}/", f"{name}/_common_metadata", f"{name}/_metadata"}
        paths |= {f"{name}/{file.name}" for file in split.files}
    return paths.__contains__


DATASET = Output("a dataset", own_paths=_own_paths)
