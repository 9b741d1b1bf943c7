"""Carries a driver's output and exit code back to `submit`, through a file that both can reach.

In cluster mode the output would stay in a container's log and every failure would exit with 1. In
client mode spark-submit would merge the two streams. A file beside it stands for the signal that cannot
be sent to a driver on another host.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import signal
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any, TextIO

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location, locate

VARIABLE = "SPARKDL_SYNC_REPORT"
_SEND_SECONDS = 1.0
_KEPT_SECONDS = 60
_LEAST_RECORDS = 200
Record = dict[str, Any]


class _Copying(io.TextIOBase):
    """A stream that also keeps a record of what is written to it."""

    def __init__(self, stream: TextIO, name: str, records: deque[Record]) -> None:
        self._stream = stream
        self._name = name
        self._records = records

    def write(self, text: str) -> int:
        self._records.append({self._name: text})
        return self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()

    def fileno(self) -> int:
        return self._stream.fileno()


def stop_file(report: Location) -> Location:
    """Give the file that asks a driver to stop. Once it exists, the driver sends itself SIGTERM."""
    return report.parent / f"{report.name}.stop"


def reported(run: Callable[[], int]) -> int:
    """Call `run`, which gives an exit code. Under `submit`, copy that and its output to the report."""
    path = os.environ.pop(VARIABLE, None)
    if path is None:
        return run()
    file = locate(path)
    done = threading.Event()
    code = 1
    records: deque[Record] = deque()
    recent: deque[tuple[float, Record]] = deque()
    driver = uuid.uuid4().hex
    numbers = itertools.count()
    is_sent = False

    def send(**outcome: int) -> None:
        """Replace the report. It holds only recent output, so it stays small however long the job."""
        nonlocal is_sent
        while records:
            recent.append((time.monotonic(), records.popleft() | {"number": next(numbers)}))
            is_sent = False
        while len(recent) > _LEAST_RECORDS and time.monotonic() - recent[0][0] > _KEPT_SECONDS:
            recent.popleft()
        if outcome or not is_sent:
            # The job matters more than its report; what was not sent is tried again.
            with contextlib.suppress(Exception):
                file.write_json({"driver": driver, "records": [record for _, record in recent], **outcome})
                is_sent = True

    def keep_sending() -> None:
        is_signalled = False
        while not done.wait(_SEND_SECONDS):
            send()
            with contextlib.suppress(Exception):
                if not is_signalled and stop_file(file).exists(patient=False) and not done.is_set():
                    is_signalled = True
                    os.kill(os.getpid(), signal.SIGTERM)

    sender = threading.Thread(target=keep_sending, name="report", daemon=True)
    sender.start()
    streams = sys.stdout, sys.stderr
    sys.stdout = _Copying(streams[0], "stdout", records)
    sys.stderr = _Copying(streams[1], "stderr", records)
    try:
        code = run()
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        sys.stdout, sys.stderr = streams
        done.set()
        sender.join()
        send(exit_code=code)
    return code


class Reader:
    """Follows a driver's report from the side of `submit`."""

    def __init__(self, file: Location) -> None:
        self._file = file
        self._driver = ""
        self._shown = -1
        self.exit_code: int | None = None

    def ask_to_stop(self) -> bool:
        """Ask the driver to stop. Tell whether one has started."""
        if self._driver:
            stop_file(self._file).write(b"")
        return bool(self._driver)

    def show_new(self) -> None:
        """Print the output that has not been shown yet, and note the exit code if there is one."""
        try:
            report = self._file.read_json()
        except (OSError, UsageError):
            return  # It is empty until the driver starts, and storage may be down for a while.
        if report["driver"] != self._driver:  # YARN's next attempt
            self._driver = report["driver"]
            self._shown = -1
        self.exit_code = report.get("exit_code")
        for record in report["records"]:
            if record["number"] > self._shown:
                self._shown = record["number"]
                for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
                    print(record.get(name, ""), end="", file=stream, flush=True)
