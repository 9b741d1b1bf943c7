"""Makes a dataset appear whole or not at all: it is built in a hidden, private folder beside its place."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sparkdl_sync.dataset.manifest import MANIFEST, Manifest, read_manifest, require_files
from sparkdl_sync.errors import RunBusyError, UsageError
from sparkdl_sync.formats import encoding_files
from sparkdl_sync.runs import lease
from sparkdl_sync.storage import Location, full_disk, receipts
from sparkdl_sync.storage.replacing import Output, discard, hand_on_access, require_replaceable

_LEASES = ".lease"
# Every path that a dataset can have.
_OF_ENCODING = rf"{encoding_files.FOLDER}/({encoding_files.NAME})?"
DATASET_PATH = re.compile(
    rf"_manifest\.json|_skipped\.jsonl|_duplicates\.jsonl|{re.escape(receipts.NAME)}|{_OF_ENCODING}"
    r"|_retired/|(_retired/)?(train|val|test)/(part-(v\d+-)?\d{5,}\.parquet|_common_metadata|_metadata)?"
    rf"|_versions/(\d+/(_manifest\.json|source\.parquet|{_OF_ENCODING})?)?"
    rf"|{re.escape(receipts.READERS)}/(\w+\.(json|loader))?"
)
DATASET = Output("a dataset", kind="dataset", marker=MANIFEST)


class Stage(NamedTuple):
    """Where a dataset is built, and a folder for the files that building it needs."""

    dataset: Location
    work: Location


def _is_staged(path: str) -> bool:
    """Tell whether `prepare` writes this path in its hidden folder."""
    top, slash, inner = path.partition("/")
    if not slash:
        return False
    if top == _LEASES:
        return not inner or bool(lease.FILE_NAME.fullmatch(inner))
    if top in ("dataset", "replaced"):
        return not inner or bool(DATASET_PATH.fullmatch(inner))
    return top == "work"


# The lease is the first thing to be written there, and the last to go.
_STAGE = Output("an unfinished dataset", own_paths=lambda folder: _is_staged if (folder / _LEASES).is_dir() else None)


def require_free(dataset: Location, *, overwrite: bool, inputs: Iterable[Location] = ()) -> None:
    """Refuse unless both the dataset's place and the hidden folder beside it may be written."""
    sources = list(inputs)
    place = require_replaceable(dataset, DATASET, inputs=sources, overwrite=overwrite)
    require_replaceable(_hidden_folder(place), _STAGE, inputs=sources)


@contextlib.contextmanager
def staged(dataset: Location, *, overwrite: bool) -> Iterator[Stage]:
    """Give a place to build the dataset in, and move the dataset to its own place after the block."""
    dataset = dataset.resolved()
    with held_stage(dataset) as (stage, held):
        require_free(dataset, overwrite=overwrite)
        yield stage
        # Fails if executors wrote to their own disks.
        manifest = read_manifest(stage.dataset)
        require_files(stage.dataset, manifest)
        held.check(now=True)
        try:
            require_free(dataset, overwrite=overwrite)
        except UsageError as error:
            raise _PlaceTakenError(error) from None
        replaced = _hidden_folder(dataset) / "replaced"
        with receipts.Receipt(dataset, DATASET.kind).moving(stage.dataset, _digests(manifest)):
            hand_on_access(dataset, stage.dataset)
            if dataset.exists():
                dataset.rename(replaced)
            try:
                stage.dataset.rename(dataset)
            finally:
                _restore(replaced, dataset)


class _PlaceTakenError(UsageError):
    """A file was put in the dataset's place meanwhile. The stage then stays, so that no work is lost."""


@contextlib.contextmanager
def held_stage(dataset: Location) -> Iterator[tuple[Stage, lease.Lease]]:
    """Give the hidden folder beside a dataset, which one writer holds at a time.

    The stage outlives an interruption, so that the next `prepare` carries on. Bad input leaves nothing.
    """
    folder = require_replaceable(_hidden_folder(dataset), _STAGE)
    is_over = False
    with full_disk.explained():
        folder.make_private_folder()
    try:
        with full_disk.explained(), lease.hold(folder / _LEASES) as held:
            _restore(folder / "replaced", dataset)
            try:
                yield Stage(folder / "dataset", folder / "work"), held
            except UsageError as error:
                is_over = not isinstance(error, _PlaceTakenError)
                raise
            is_over = True
    except RunBusyError:
        raise RunBusyError(f"Another prepare is writing {dataset}. Wait for it, or choose another path.") from None
    finally:
        if is_over:
            with contextlib.suppress(OSError):  # The next prepare clears what is left.
                discard(folder, _is_staged)


def _digests(manifest: Manifest) -> receipts.Digests:
    return {f"{name}/{file.name}": file.sha256 for name, split in manifest.splits.items() for file in split.files}


def _hidden_folder(dataset: Location) -> Location:
    return dataset.parent / f".{dataset.name}.partial"


def _restore(replaced: Location, dataset: Location) -> None:
    """Put the old dataset back if the new one did not take its place."""
    if not replaced.exists():
        return
    if dataset.exists():
        discard(replaced, DATASET_PATH.fullmatch)
    else:
        replaced.rename(dataset)
