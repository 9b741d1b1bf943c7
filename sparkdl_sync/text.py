"""Turns bytes and file names into text."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterable

from sparkdl_sync.errors import UsageError


def possible_encodings(start: bytes) -> list[str]:
    """List the encodings that a file with these first bytes may have. The first that fits all of it is right."""
    return ["utf_16"] if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else ["utf_8", "cp1252"]


def can_decode(blocks: Iterable[bytes], encoding: str) -> bool:
    """Tell whether consecutive blocks of bytes are valid in an encoding."""
    try:
        for _ in codecs.iterdecode(blocks, encoding):
            pass
    except UnicodeError:
        return False
    return True


def choose_encoding(start: bytes, fits: Callable[[str], bool], name: object) -> str:
    """Give the encoding of a file that begins with `start`. `name` is what an error calls the file."""
    for encoding in possible_encodings(start):
        if fits(encoding):
            return encoding
    raise UsageError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")


def decode_text(raw: bytes, name: object) -> str:
    """Decode a file that an editor or a spreadsheet saved. `name` is what an error calls the file."""
    encoding = choose_encoding(raw, lambda encoding: can_decode([raw], encoding), name)
    return raw.decode(encoding).removeprefix("\ufeff")


def storable(name: str) -> str:
    """Give a file's name as valid Unicode. Bytes that are not UTF-8 become escapes such as `\\xe9`."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
