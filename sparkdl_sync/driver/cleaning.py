"""Frees what finished runs and earlier versions of datasets no longer need. A model is never touched."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from sparkdl_sync.console import say
from sparkdl_sync.dataset import versions
from sparkdl_sync.dataset.manifest import MANIFEST, RETIRED, VERSIONS, Manifest, read_manifest
from sparkdl_sync.dataset.writing import new_versions, staging
from sparkdl_sync.errors import RunBusyError, UsageError
from sparkdl_sync.formats.migrations import runs
from sparkdl_sync.runs import checkpoints, identity, lease, listing
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.replacing import OwnPaths, discard, own_bytes

_COPY = re.compile(r"(table|images)-[0-9a-f]{16}")
_COMPUTED = re.compile(r"(pretrained|features|first-parameters)-[0-9a-f]+\.safetensors")


class _Needs(NamedTuple):
    """What the runs that stay whole may yet read."""

    places: list[Location]
    fingerprints: set[str]

    def cover(self, folder: Location) -> bool:
        return any(map(folder.contains, self.places))


def clean(folder: Location, keep: int, *, dry_run: bool) -> dict[Location, int]:
    """Leave the newest `keep` finished runs and versions whole, and give the bytes that are freed in each place."""
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}.{folder.suggestion()}")
    found = listing.below(folder)
    trainings = [run for run in found.runs if (run.folder.root / "run.json").exists()]
    # Of a search's trials, the winner is the last to be cleaned.
    trainings.sort(key=found.has_lost)
    spent = [run.folder for run in trainings if _is_over(run)][keep:]
    gone = {run.root for run in spent}
    needs = _needs_of(run.folder for run in trainings if run.folder.root not in gone)
    freed: dict[Location, int] = {}

    def free(holder: contextlib.AbstractContextManager[object], parts: Iterable[tuple[Location, OwnPaths]]) -> None:
        if sized := [(place, own, size) for place, own in parts if (size := own_bytes(place, own))]:
            try:
                with contextlib.nullcontext() if dry_run else holder:
                    for place, own, size in sized:
                        if not dry_run:
                            discard(place, own)
                        freed[place] = size
            except RunBusyError as error:
                say(f"Left alone: {error}")

    for run in spent:
        free(lease.hold(run.leases), _of_run(run, needs))
    for search in found.searches:
        free(lease.hold(RunFolder(search).leases), _copies_in(RunFolder(search / ".data"), needs))
    for dataset in found.datasets:
        readers = (run for place in versions.readers(dataset) for run in listing.below(place).runs)
        wanted = needs.fingerprints | _needs_of(run.folder for run in readers if not _is_over(run)).fingerprints
        free(_held_dataset(dataset), _of_dataset(dataset, keep, wanted | versions.read_by_loaders(dataset)))
    return freed


def _is_over(run: listing.Listed) -> bool:
    return run.is_over and lease.holder(run.folder.leases) is None


def _needs_of(kept: Iterable[RunFolder]) -> _Needs:
    needs = _Needs([], set())
    for run in kept:
        record = runs.read(run.root)
        needs.fingerprints.add(record["fingerprint"])
        needs.places.extend(map(locate, filter(None, [record["dataset"], runs.settings(run.root).get("init_from")])))
    return needs


def _of_run(run: RunFolder, needs: _Needs) -> Iterator[tuple[Location, OwnPaths]]:
    if not needs.cover(run.checkpoints.folder):
        yield run.checkpoints.folder, checkpoints.is_own
    # A run of 0.1.0 is recognised only by its copy.
    if not identity.keeps_former_defaults(run):
        yield from _copies_in(run, needs)
        yield run.data, _COMPUTED.fullmatch


def _copies_in(run: RunFolder, needs: _Needs) -> Iterator[tuple[Location, OwnPaths]]:
    for entry in run.data.list():
        if _COPY.fullmatch(entry.name) and not needs.cover(run.data / entry.name):
            yield run.data / entry.name, staging.DATASET_PATH.fullmatch


def _of_dataset(dataset: Location, keep: int, fingerprints: Collection[str]) -> Iterator[tuple[Location, OwnPaths]]:
    """A version's manifest stays, by which a finished run still knows its data."""
    newest = read_manifest(dataset).version
    earlier = [each for each in versions.kept(dataset) if each.version < newest]
    spent = [each for each in earlier[max(keep - 1, 0) :] if each.fingerprint not in fingerprints]
    whole = [each for each in earlier if each not in spent]

    def files_of(manifests: Iterable[Manifest]) -> set[str]:
        return {
            f"{name}/{file.name}" for each in manifests for name, split in each.splits.items() for file in split.files
        }

    retired = files_of(spent) - files_of(whole)

    def is_spent(split: str, path: str) -> bool:
        return f"{split}/{path}" in retired

    def is_of_version(version: int, path: str) -> bool:
        return path != MANIFEST and bool(staging.DATASET_PATH.fullmatch(f"{VERSIONS}/{version}/{path}"))

    for split in sorted({path.partition("/")[0] for path in retired}):
        yield dataset / RETIRED / split, functools.partial(is_spent, split)
    for manifest in spent:
        yield manifest.own_folder(dataset), functools.partial(is_of_version, manifest.version)


@contextlib.contextmanager
def _held_dataset(dataset: Location) -> Iterator[None]:
    with staging.held_stage(dataset.resolved()):
        yield
        new_versions.tidy(dataset, read_manifest(dataset))
