"""A dataset's earlier versions, which stay for the runs that began with them."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator

from sparkdl_sync.dataset.manifest import VERSIONS, Manifest, is_dataset, read_manifest
from sparkdl_sync.storage import Location, locate, receipts

_OF_A_LOADER = ".loader"


def kept(dataset: Location) -> Iterator[Manifest]:
    """Yield the numbered manifests, newest first."""
    numbers = [int(entry.name) for entry in (dataset / VERSIONS).list() if entry.name.isdecimal()]
    folders = (dataset / VERSIONS / str(number) for number in sorted(numbers, reverse=True))
    return map(read_manifest, filter(is_dataset, folders))


def with_fingerprint(dataset: Location, newest: Manifest, fingerprint: str) -> Manifest:
    """Give the version that has a fingerprint, or else the newest."""
    if fingerprint == newest.fingerprint or newest.version == 1:
        return newest
    return next((manifest for manifest in kept(dataset) if manifest.fingerprint == fingerprint), newest)


def note_reader(dataset: Location, manifest: Manifest, run: Location) -> None:
    """Leave word of a run in a dataset that is kept up to date, so that `clean` finds the run wherever it lies."""
    with contextlib.suppress(OSError):  # The dataset may be another user's.
        if is_dataset(manifest.own_folder(dataset)):
            name = hashlib.sha256(ascii(str(run)).encode()).hexdigest()[:16]
            (dataset / receipts.READERS / f"{name}.json").write_json({"run": str(run)})


def readers(dataset: Location) -> list[Location]:
    """List the runs that have left word."""
    folder = dataset / receipts.READERS
    return [locate((folder / entry.name).read_json()["run"]) for entry in folder.list() if entry.name.endswith(".json")]


def note_loader(dataset: Location, manifest: Manifest) -> None:
    """Leave word that a user's own loop reads a version. Nothing tells when that loop will no longer resume."""
    note = dataset / receipts.READERS / f"{manifest.fingerprint}{_OF_A_LOADER}"
    with contextlib.suppress(OSError):  # The dataset may be another user's.
        if not manifest.foreign and not note.exists():
            note.write(b"")


def read_by_loaders(dataset: Location) -> set[str]:
    """Give the fingerprints of the versions that loaders have left word of."""
    names = (entry.name for entry in (dataset / receipts.READERS).list())
    return {name.removesuffix(_OF_A_LOADER) for name in names if name.endswith(_OF_A_LOADER)}
