"""Recognises a full disk or quota, and says so in one line."""

from __future__ import annotations

import errno
import re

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
