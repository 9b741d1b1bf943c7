"""Recognises a full disk or quota, and says so in one line."""

from __future__ import annotations

import contextlib
import errno
import re
from collections.abc import Iterator

from sparkdl_sync.errors import SparkdlError

# Executors, the JVM and remote stores give only words.
_WORDS = re.compile(r"No space left on device|File too large|quota\b.*\bexceeded", re.I)
_ERROR_CLASS = re.compile(r"^.*(?:Error|Exception): ")
_MOST_CHARACTERS = 400


def is_full(error: OSError) -> bool:
    """Tell whether an error means that there is no room."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or bool(_WORDS.search(str(error)))


def reason_in(trace: str) -> str | None:
    """Find the line of a Python or Java trace that says that there is no room."""
    for line in trace.splitlines():
        if _WORDS.search(line):
            return _ERROR_CLASS.sub("", line).strip()[:_MOST_CHARACTERS]
    return None


def full_disk_message(reason: object) -> str:
    """Give the line that a user sees."""
    return f"A disk or quota is full ({reason}). Make room, and repeat the command."


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Raise one line in place of any error in the block that comes of a full disk, here or on an executor."""
    try:
        yield
    except SparkdlError:
        raise
    except Exception as error:
        if reason := reason_in(str(error)):
            raise SparkdlError(full_disk_message(reason)) from None
        raise
