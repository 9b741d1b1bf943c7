"""Makes sure that workers read the rows that the driver opened, without reading a large dataset twice.

A file that we write has a digest of its rows in its footer, which a reader parses anyway. Any other file is known by
its size and its time of change. If only the time differs, the file's checksum decides, where it has one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import pyarrow as pa

from sparkdl_sync.dataset.manifest import DataFile, Manifest, read_manifest
from sparkdl_sync.errors import SparkdlError, UsageError
from sparkdl_sync.storage import Location

T = TypeVar("T")
DIGEST_KEY = b"sparkdl_sync.rows_digest"
# A dataset up to this size is cheap enough to hash whole.
SMALL_BYTES = 64 * 2**20
_MOST_READS = 3
# Parquet's pages have checksums too. Petastorm's pyarrow, 14, has no options for them, and goes without.
_HAS_PAGE_CHECKSUMS = int(pa.__version__.partition(".")[0]) >= 15
WRITE_CHECKSUMS = {"write_page_checksum": True} if _HAS_PAGE_CHECKSUMS else {}
VERIFY_CHECKSUMS = {"page_checksum_verification": True} if _HAS_PAGE_CHECKSUMS else {}


def stamp(store: Location, modified: float) -> float:
    """Round a time of change so that a listing and a look-up agree. S3's look-ups give only whole seconds."""
    if store.scheme in ("s3", "s3a"):
        return modified // 10**9
    return float(modified)  # A manifest holds a float, which has too few digits for a count of nanoseconds.


def stamped(dataset: Location, manifest: Manifest) -> Manifest:
    """Add its files' times of change to a prepared dataset's manifest, unless it has a better way to know them."""
    files = [file for split in manifest.splits.values() for file in split.files]
    is_small = sum(file.size for file in files) <= SMALL_BYTES
    if all(file.rows_digest or (is_small and file.sha256) for file in files):
        return manifest
    splits = {}
    for name, split in manifest.splits.items():
        stamps = {entry.name: stamp(dataset, entry.modified) for entry in (dataset / name).list()}
        dated = tuple(file.model_copy(update={"stamp": stamps.get(file.name)}) for file in split.files)
        splits[name] = split.model_copy(update={"files": dated})
    if read_manifest(dataset) != manifest:
        raise UsageError(f"{dataset} was replaced while it was being opened. Repeat the command.")
    return replace(manifest, splits=splits)


def require_digest(place: Location, file: DataFile, footer: Mapping[bytes, bytes] | None) -> None:
    """Check an open file by the keys and values of its footer."""
    if file.rows_digest and (footer or {}).get(DIGEST_KEY) != file.rows_digest.encode():
        raise _changed(place)


class Guard:
    """Checks that a file is the recorded one before it is first read, and that it is still so after every read."""

    def __init__(self) -> None:
        self._checked: dict[str, tuple[int, float]] = {}

    def read(self, place: Location, file: DataFile, read: Callable[[], T]) -> T:
        """Give the result of `read`, which is repeated if the file was touched meanwhile but is the same."""
        for _ in range(_MOST_READS):
            before = self._checked.pop(file.name, None) or _verified_state(place, file)
            try:
                result = read()
            except Exception:
                if _state(place) == before:
                    raise
                continue
            if _state(place) == before:
                self._checked[file.name] = before
                return result
        raise _changed(place)


def _state(place: Location) -> tuple[int, float]:
    """Give a file's size and its time of change."""
    info = place.info()
    if info is None:
        raise SparkdlError(
            f"{place} is missing. Check that every executor can reach it. If the dataset was removed or replaced, "
            "put it back and repeat the command."
        )
    return info.size, stamp(place, info.modified)


def _verified_state(place: Location, file: DataFile) -> tuple[int, float]:
    size, modified = _state(place)
    if size != file.size:
        raise _changed(place)
    if file.rows_digest or modified == file.stamp:
        return size, modified
    if file.sha256:
        if place.sha256() != file.sha256:
            raise _changed(place)
    elif file.stamp is not None:
        raise SparkdlError(
            f"{place} has changed since this command opened the dataset: it was written again, and has no checksum "
            "to show that its rows are the same. Repeat the command when nothing is writing the dataset. "
            "If each node has a copy of it, the copies must keep the files' times."
        )
    return size, modified


def _changed(place: Location) -> SparkdlError:
    return SparkdlError(
        f"{place} has changed: it does not hold the rows that were recorded for the dataset, so it was not used. "
        "Put the dataset back as it was and repeat the command, or start a new run on the new data."
    )
