"""Tells whether a source still gives the dataset that was prepared from it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence

from sparkdl_sync.console import some
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.dataset.writing import preparation
from sparkdl_sync.dataset.writing.staging import Stage
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources import layouts
from sparkdl_sync.sources.index import archives
from sparkdl_sync.sources.index.tree import Mapper, Tree
from sparkdl_sync.sources.layouts import given, lists, parquet
from sparkdl_sync.sources.layouts.found import Found, Hints
from sparkdl_sync.storage import Location
from sparkdl_sync.text import storable


def listing_digest(source: Location, hints: Hints, work: Location, mapper: Mapper) -> str:
    """Digest the names, sizes and times of a source's files. While it stays the same, so does the source."""
    root, files = given.resolve(source)
    tree = Tree(root, work, mapper)
    tree.files += files
    if not files:
        tree.walk()
    listed = list(tree.files)
    has_list = any(file.path.lower().endswith(lists.EXTENSIONS) for file in listed) or parquet.data_files(tree)
    if has_list and not any(map(archives.is_archive, listed)):
        # A list may name images that lie elsewhere.
        found = layouts.detect(Tree(root, work, mapper), files, hints)
        listed += [file for split in found.splits.values() for file in split]
    digest = hashlib.sha256()
    for entry in sorted((file.path, file.size, file.stamp, file.label or "") for file in listed):
        digest.update(json.dumps(entry).encode())
    return digest.hexdigest()


def change_in(source: Location, hints: Hints, manifest: Manifest, work: Location, mapper: Mapper) -> str | None:
    """Say how a source differs from a dataset that was prepared from it with the default options, if it does.

    The images are read only if their names and labels show no difference.
    """
    root, files = given.resolve(source)
    stage = Stage(work / "dataset", work / "work")
    tree = Tree(root, stage.work, mapper)
    found = layouts.detect(tree, files, hints)
    if change := _change_in_names(found, manifest):
        return change
    try:
        fresh = preparation.write_dataset(tree, found, stage, preparation.Options(), mapper)
    except UsageError as error:
        return f"it can no longer be prepared ({str(error).splitlines()[0].rstrip(':.')})"
    return None if fresh.fingerprint == manifest.fingerprint else "some of its images, names or labels differ"


def _change_in_names(found: Found, manifest: Manifest) -> str | None:
    classes = [storable(name) for name in found.classes or sorted(found.labels())]
    if added := _missing(classes, manifest.classes):
        return f"it has new classes ({some(added)})"
    if removed := _missing(manifest.classes, classes):
        return f"it has lost classes ({some(removed)})"
    now = sum(map(len, found.splits.values()))
    used = sum(split.rows for split in manifest.splits.values())
    # Unreadable images that have since been cleared away are no change.
    if not used <= now <= used + manifest.skipped:
        return f"it has {now:,} images, and had {used + manifest.skipped:,}"
    return None


def _missing(names: Sequence[str], among: Sequence[str]) -> list[str]:
    return sorted(set(names) - set(among))
