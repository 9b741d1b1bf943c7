"""Tells whether a source still gives the dataset that was prepared from it."""

from __future__ import annotations

import hashlib
import json

from sparkdl_sync.console import some
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.dataset.writing import preparation
from sparkdl_sync.dataset.writing.staging import Stage
from sparkdl_sync.errors import UsageError, first_line
from sparkdl_sync.formats.migrations import manifests
from sparkdl_sync.sources import layouts
from sparkdl_sync.sources.index import archives
from sparkdl_sync.sources.index.tree import Mapper
from sparkdl_sync.sources.layouts import given, lists, parquet
from sparkdl_sync.sources.layouts.labels import Hints, Labelled
from sparkdl_sync.storage import Location
from sparkdl_sync.text import storable


def listing_digest(source: Location, hints: Hints, work: Location, mapper: Mapper) -> str:
    """Digest the names, sizes and times of a source's files. While it stays the same, so does the source."""
    tree = given.list_source(source, work, mapper)
    listed = list(tree.files)
    has_list = any(file.path.lower().endswith(lists.EXTENSIONS) for file in listed) or parquet.data_files(tree)
    if has_list and not any(map(archives.is_archive, listed)):
        # A list may name images that lie elsewhere.
        listed += layouts.detect(tree, hints).files()
    digest = hashlib.sha256()
    for entry in sorted((file.path, file.size, file.stamp, file.label or "") for file in listed):
        digest.update(json.dumps(entry).encode())
    return digest.hexdigest()


def change_in(source: Location, hints: Hints, manifest: Manifest, work: Location, mapper: Mapper) -> str | None:
    """Say how a source differs from a dataset that was prepared from it with the default options, if it does.

    The images are read only if their names and labels show no difference.
    """
    stage = Stage(work / "dataset", work / "work")
    tree = given.list_source(source, stage.work, mapper)
    found = layouts.detect(tree, hints)
    if change := _change_in_names(found, manifest):
        return change
    try:
        fresh = preparation.write_dataset(tree, found, stage, options_of(manifest), mapper)
    except UsageError as error:
        return f"it can no longer be prepared ({first_line(error).rstrip(':.')})"
    return None if fresh.fingerprint == manifest.fingerprint else "some of its images, names or labels differ"


def options_of(copy: Manifest) -> preparation.Options:
    """Give the options with which a run's copy of a source can be made again."""
    return preparation.Options(former_split=manifests.has_former_split(copy.format_version))


def _change_in_names(found: Labelled, manifest: Manifest) -> str | None:
    classes = set(map(storable, found.classes or found.labels()))
    if added := sorted(classes - set(manifest.classes)):
        return f"it has new classes ({some(added)})"
    if removed := sorted(set(manifest.classes) - classes):
        return f"it has lost classes ({some(removed)})"
    now = len(found.files())
    used = sum(split.rows for split in manifest.splits.values())
    # Unreadable images that have since been cleared away are no change.
    if not used <= now <= used + manifest.skipped + manifest.duplicates:
        return f"it has {now:,} images, and had {used + manifest.skipped:,}"
    return None
