"""The folder in which a user's own code runs, and whose files outlive its gang.

On a mounted disk the workers run in it. For any other store each runs in a local copy, whose changes are stored in
batches: first aside, then a journal that lists them, and then in their places. So a checkpoint of several files comes
back whole or not at all.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.filesystem import completed_name

# Files are stored once none has changed for so long.
QUIET_SECONDS = 1.0
# Logs grow all the time, so they are stored as they are, and less often.
_LOG = re.compile(r"\.(log|out|err|txt|csv|jsonl)$|tfevents")
_ROUNDS_BETWEEN_LOGS = 30
_LAST_TRIES = 3
_JOURNAL = "journal.json"
# Each file's size and time of change, by its path.
_Listing = dict[str, tuple[int, int]]


class WorkingFolder:
    def __init__(self, run: Location) -> None:
        self.place = run / "work"
        self._batches = run / ".work"

    def settle(self) -> None:
        """Finish the batches that have a journal, and drop the others. No worker may be running."""
        for entry in self._batches.list():
            self.finish(self._batches / entry.name)
        self._batches.remove()

    @contextlib.contextmanager
    def entered(self, rank: int, say: Callable[[str], None]) -> Iterator[None]:
        """Make it this worker's current folder."""
        if self.place.is_local:
            os.makedirs(self.place.path, exist_ok=True)
            os.chdir(self.place.path)
            yield
            return
        with tempfile.TemporaryDirectory(prefix="sparkdl-sync-work-") as scratch:
            copy = _Copy(self, self._batches / str(rank), Path(scratch))
            os.chdir(copy.folder)
            with copy.kept_up(say):
                yield

    def finish(self, batch: Location) -> None:
        """Put a batch in its place if it has a journal, and clear it away. This may be repeated."""
        if (batch / _JOURNAL).exists():
            journal = (batch / _JOURNAL).read_json()
            for number, path in enumerate(journal["written"]):
                if (batch / str(number)).exists():
                    (self.place / path).remove()
                    (self.place / path).parent.make_folder()
                    (batch / str(number)).rename(self.place / path)
            for path in journal["removed"]:
                self._remove(self.place / path)
        batch.remove()

    def _remove(self, place: Location) -> None:
        """An empty folder would be taken for a checkpoint."""
        place.remove()
        if place.parent != self.place and not place.parent.list():
            self._remove(place.parent)


class _Copy:
    """One worker's local copy."""

    def __init__(self, stored: WorkingFolder, batch: Location, scratch: Path) -> None:
        self._stored = stored
        self._batch = batch
        self.folder = scratch / "work"
        self._links = scratch / "links"
        self.folder.mkdir()
        _fetch(stored.place, locate(self.folder))
        self._known = _listing(self.folder)

    @contextlib.contextmanager
    def kept_up(self, say: Callable[[str], None]) -> Iterator[None]:
        """Store the changes during the block, and at its end. After an error, only what had come to rest is stored."""
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(done, say), name="working folder", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
        for tries_left in reversed(range(_LAST_TRIES)):
            try:
                return self._store(_listing(self.folder))
            except OSError:
                if not tries_left:
                    raise

    def _watch(self, done: threading.Event, say: Callable[[str], None]) -> None:
        before = self._known
        rounds = 0
        while not done.wait(QUIET_SECONDS):
            now = _listing(self.folder)
            rounds += 1
            is_due = _without_logs(now) != _without_logs(self._known) or rounds >= _ROUNDS_BETWEEN_LOGS
            if is_due and _without_logs(now) == _without_logs(before):
                rounds = 0
                try:
                    self._store(now)
                except OSError as error:
                    say(f"The working folder could not be stored in {self._stored.place}, and is tried again: {error}")
            before = now

    def _store(self, listing: _Listing) -> None:
        self._stored.finish(self._batch)
        written = [path for path in listing if listing[path] != self._known.get(path)]
        removed = [path for path in self._known if path not in listing]
        if not written and not removed:
            return
        # Links keep the files, should the code delete an older checkpoint meanwhile.
        shutil.rmtree(self._links, ignore_errors=True)
        self._links.mkdir()
        for number, path in enumerate(written):
            file = self.folder / path
            (os.symlink if file.is_symlink() else os.link)(file, self._links / str(number))
        for number in range(len(written)):
            (self._batch / str(number)).write(locate(self._links / str(number)).chunks())
        after = _listing(self._links)
        if all(after[str(number)] == listing[path] or _LOG.search(path) for number, path in enumerate(written)):
            (self._batch / _JOURNAL).write_json({"written": written, "removed": removed})
            self._stored.finish(self._batch)
            self._known = listing


def _fetch(stored: Location, local: Location) -> None:
    for entry in stored.list():
        if entry.is_dir:
            _fetch(stored / entry.name, local / entry.name)
        elif completed_name(entry.name) == entry.name:
            (local / entry.name).write((stored / entry.name).chunks())


def _listing(folder: Path) -> _Listing:
    listing = {}
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG((status := file.stat()).st_mode):
                    listing[str(file.relative_to(folder))] = (status.st_size, status.st_mtime_ns)
    return listing


def _without_logs(listing: _Listing) -> _Listing:
    return {path: state for path, state in listing.items() if not _LOG.search(path)}
