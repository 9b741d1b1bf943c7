"""Rides out a store that is failing or silent, and says what is being waited for.

Outside `retrying`, an error is raised at once: a quick command should not wait for a NameNode.
"""

from __future__ import annotations

import contextlib
import errno
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from sparkdl_sync.storage.full_disk import is_full

T = TypeVar("T")
_ANSWERS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_LASTING = (errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)
_FIRST_REPORT_SECONDS = 5
_REPORT_SECONDS = 30


@dataclass(eq=False)
class Operation:
    """A storage operation in flight, and the last error that it met."""

    where: object
    started: float = field(default_factory=time.monotonic)
    error: str | None = None


# For the whole process, because loaders and checkpoints use storage from threads of their own.
_limits: list[float] = []
_in_flight: list[Operation] = []


def is_retrying() -> bool:
    """Tell whether any thread is within `retrying`."""
    return bool(_limits)


def limit() -> float | None:
    """Give the seconds for which a failing operation is repeated now, or None outside `retrying`."""
    return max(_limits, default=None)


@contextlib.contextmanager
def retrying(seconds: float, say: Callable[[str], None]) -> Iterator[None]:
    """Within the block, an operation that fails is repeated for up to `seconds`."""
    done = threading.Event()

    def report() -> None:
        while not done.wait(1):
            if waited := awaited(_FIRST_REPORT_SECONDS):
                say(waited)
                done.wait(_REPORT_SECONDS)

    _limits.append(seconds)
    threading.Thread(target=report, name="retrying", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        _limits.remove(seconds)


def oldest_operation() -> Operation | None:
    """Give the operation that has been in flight longest, if there is one."""
    return next(iter(_in_flight.copy()), None)  # Other threads change the list.


@contextlib.contextmanager
def in_flight(operation: Operation | None) -> Iterator[None]:
    """Count an operation as awaited within the block. It may be another process's."""
    if operation is not None:
        _in_flight.append(operation)
    try:
        yield
    finally:
        if operation is not None:
            _in_flight.remove(operation)


def awaited(at_least: float) -> str | None:
    """Give a sentence on the oldest operation in flight, if it has lasted so many seconds."""
    operation = oldest_operation()
    if operation and (age := time.monotonic() - operation.started) >= at_least:
        reason = f": {operation.error[:200]}" if operation.error else "."
        return f"Waiting for {operation.where}, for {age:.0f} s so far{reason}"
    return None


def with_retries(where: object, action: Callable[[], T]) -> T:
    """Call `action`. Within `retrying`, repeat it after an error that may pass, so it must be safe to repeat."""
    if not _limits:
        return action()
    operation = Operation(where)
    pause = 0.1
    with in_flight(operation):
        while True:
            try:
                return action()
            except OSError as error:
                lasting = isinstance(error, _ANSWERS) or error.errno in _LASTING or "ACCESS_DENIED" in str(error)
                if lasting or is_full(error) or time.monotonic() - operation.started >= (limit() or 0):
                    raise
                operation.error = str(error)
            time.sleep(pause)
            pause = min(2 * pause, 5)
