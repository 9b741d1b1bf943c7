"""The hidden folder beside an output, in which one command at a time makes it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator

from sparkdl_sync.errors import RunBusyError
from sparkdl_sync.runs import lease
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.filesystem import completed_name
from sparkdl_sync.storage.replacing import Output, OwnPaths, discard, remove_own, require_replaceable

MADE = "out"
_LEASES = ".lease"
# Before there were leases here, this file marked the folder as ours.
_MARKER = "begun"
# The output, Spark's rows for a CSV file, and a source's index.
_WORK_PATH = re.compile(rf"{_MARKER}|{MADE}|({MADE}|scored|[0-9a-f]{{24,32}})/.*", re.DOTALL)
_ANY_PATH = re.compile(rf"{_WORK_PATH.pattern}|{re.escape(_LEASES)}/({lease.FILE_NAME.pattern})?", re.DOTALL)


def _own_paths(folder: Location) -> OwnPaths | None:
    return _ANY_PATH.fullmatch if (folder / _LEASES).is_dir() or (folder / _MARKER).exists() else None


_WORK = Output("an unfinished output", own_paths=_own_paths)


def require_usable(place: Location, inputs: Iterable[Location] = ()) -> Location:
    """Refuse unless the hidden folder beside an output may be written, and give it."""
    folder = require_replaceable(place.parent / f".{place.name}.partial", _WORK, inputs=inputs)
    place.parent.require_writable()
    return folder


@contextlib.contextmanager
def beside(place: Location) -> Iterator[Location]:
    """Give the private folder for the block. What a dead writer left there is cleared, and a live one is refused."""
    folder = require_usable(place)
    folder.make_private_folder()
    try:
        with lease.hold(folder / _LEASES):
            remove_own(folder, _WORK_PATH.fullmatch)
            _remove_unfinished(place)
            yield folder
    except RunBusyError:
        raise RunBusyError(f"Another command is writing {place}. Wait for it, or choose another path.") from None
    finally:
        with contextlib.suppress(OSError):  # The next writer clears what is left.
            if lease.holder(folder / _LEASES) is None:
                discard(folder, _ANY_PATH.fullmatch)


def _remove_unfinished(place: Location) -> None:
    """Remove what a killed `Location.write` left beside an output. An object store, which has no modes, keeps none."""
    with contextlib.suppress(PermissionError):
        for entry in place.parent.list() if place.parent.access() else []:
            if entry.name != place.name == completed_name(entry.name):
                (place.parent / entry.name).remove()
