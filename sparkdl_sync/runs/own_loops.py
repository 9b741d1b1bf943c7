"""The files of a run of a user's own function or script: its status, and each rank's log."""

from __future__ import annotations

import contextlib
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from sparkdl_sync.console import some
from sparkdl_sync.errors import RunBusyError, UsageError
from sparkdl_sync.runs import lease, messages
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.recorder import flush_seconds, new_status, note_gang
from sparkdl_sync.storage import locate
from sparkdl_sync.storage.replacing import json_with

MARKER = "program.json"
FORMAT_VERSION = 1
# A remote log is written whole, so a long one is written less often.
_LOG_BYTES_A_SECOND = 100_000


def require_usable(folder: RunFolder) -> None:
    """Refuse a folder that holds anything but such a run, or that another driver holds."""
    root = folder.root
    if root.exists() and not root.is_dir():
        raise UsageError(f"{root} is a file. Give a new folder for the run.")
    others = [entry.name for entry in root.list() if not entry.name.startswith(".")]
    if others and not (MARKER in others and json_with("digest")(root / MARKER)):
        raise UsageError(f"{root} holds other files ({some(others)}), and no run of a script. Give a new folder.")
    root.require_writable()
    lease.require_free(folder.leases)


def has_finished(folder: RunFolder, digest: str | None) -> bool:
    """Tell whether the script with this digest has run to its end. A function has no digest."""
    has_succeeded = folder.is_started() and folder.status()["state"] == "succeeded"
    return has_succeeded and digest is not None and (folder.root / MARKER).read_json()["digest"] == digest


def has_other_work(folder: RunFolder, digest: str | None) -> bool:
    """Tell whether the working folder has files that other code or other arguments may have left."""
    if not (folder.root / MARKER).exists() or not (folder.root / "work").list():
        return False
    return digest is None or (folder.root / MARKER).read_json()["digest"] != digest


class Records:
    """Keeps what happens. A thread stores it, so that a slow store does not hold up the gang's driver."""

    def __init__(self, folder: RunFolder, held: lease.Lease, scratch: Path) -> None:
        self._folder = folder
        self._held = held
        self._logs = folder.root / "logs"
        self._local_logs = Path(self._logs.path) if self._logs.is_local else scratch
        self._local_logs.mkdir(exist_ok=True)
        if not self._logs.is_local:
            for entry in self._logs.list():
                (scratch / entry.name).write_bytes((self._logs / entry.name).read())
        self._stored: dict[Path, tuple[int, float]] = {}  # each log's size, and when it was stored
        self.status = new_status(folder.status() if folder.is_started() else {})

    def see(self, message: messages.Message) -> None:
        note_gang(self.status, message)

    def log(self, rank: int, text: str) -> None:
        with open(self._local_logs / f"rank-{rank}.log", "a", encoding="utf-8", errors="backslashreplace") as file:
            print(text, file=file)

    def flush(self, *, whole: bool = False) -> None:
        self._held.check(now=whole)
        for file in [] if self._logs.is_local else list(self._local_logs.iterdir()):
            size, stored_at = self._stored.get(file, (0, 0))
            if file.stat().st_size != size and (whole or time.time() - stored_at > size / _LOG_BYTES_A_SECOND):
                self._stored[file] = (file.stat().st_size, time.time())
                (self._logs / file.name).write(locate(file).read())
        self._folder.status_file.write_json(self.status | {"updated": round(time.time(), 3)})


@contextlib.contextmanager
def recording(folder: RunFolder, held: lease.Lease, digest: str | None) -> Iterator[Records]:
    """Keep a run's files fresh within the block, and store its last status at the end."""
    done = threading.Event()

    def keep_fresh(records: Records) -> None:
        while not done.wait(flush_seconds(folder.root)):
            with contextlib.suppress(OSError, RunBusyError):  # The driver's own thread finds a lost lease.
                records.flush()

    (folder.root / MARKER).write_json({"format_version": FORMAT_VERSION, "digest": digest})
    with tempfile.TemporaryDirectory(prefix="sparkdl-sync-logs-") as scratch:
        records = Records(folder, held, Path(scratch))
        records.flush()
        thread = threading.Thread(target=keep_fresh, args=[records], name="records", daemon=True)
        thread.start()
        try:
            yield records
        finally:
            done.set()
            thread.join()
            records.flush(whole=True)
