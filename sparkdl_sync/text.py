"""Turns bytes and file names into text."""

from __future__ import annotations

import math

from sparkdl_sync.errors import UsageError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def decode_text(raw: bytes, name: object) -> str:
    """Decode a file that an editor or a spreadsheet saved. `name` is what an error calls the file."""
    from charset_normalizer import from_bytes

    # The library rates how much each reading looks like prose, which a list of paths never does: it would take UTF-8
    # labels such as 猫 for cp1252. With no threshold and a sample of one character, the first valid encoding wins.
    match = from_bytes(raw, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise UsageError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(match)


def storable(name: str) -> str:
    """Give a file's name as valid Unicode. Bytes that are not UTF-8 become escapes such as `\\xe9`."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
