"""Remembers on this machine what is slow to work out from files, so that every submit does not repeat it."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path

from sparkdl_sync.resources import cache_folder
from sparkdl_sync.storage import locate


def remembered(kind: str, key: object, work_out: Callable[[], str]) -> str:
    """Give the stored answer for `key`, or work it out and store it.

    The key's repr must show all that the answer depends on. A cache that cannot be written costs only time.
    """
    memo = cache_folder() / kind / hashlib.sha256(ascii(key).encode()).hexdigest()
    with contextlib.suppress(OSError):
        if known := memo.read_text():
            return known
    answer = work_out()
    with contextlib.suppress(OSError):
        locate(memo).write(answer.encode())
    return answer


def stamp(file: Path) -> tuple[str, int, int, int]:
    """Give a value that changes whenever the file does."""
    status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns
