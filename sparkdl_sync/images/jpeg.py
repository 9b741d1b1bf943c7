"""Reads and alters a JPEG's header, without decoding."""

from __future__ import annotations

import struct
from typing import NamedTuple

_SCAN = 0xDA
_APP1 = 0xE1
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
# One more block of rows, because colour is interpolated from the rows below.
_MARGIN = 16


class Header(NamedTuple):
    """What the segments before the first scan say."""

    frame: int | None  # where the frame's header starts, unless the file is arithmetic or lossless
    has_metadata: bool  # EXIF or XMP, either of which can hold an orientation


def read_header(raw: bytes) -> Header:
    """Walk over the segments once."""
    frames = []
    has_metadata = False
    position = 2
    while 0 <= (position := raw.find(b"\xff", position)) < len(raw) - 3 and (marker := raw[position + 1]) != _SCAN:
        if marker in (0, 0xFF):
            position += 1
            continue
        if marker in _FRAMES:
            frames.append(position + 4 if marker in _HUFFMAN_FRAMES else None)
        has_metadata |= marker == _APP1
        position += 2 + 256 * raw[position + 2] + raw[position + 3]
    return Header(frames[0] if frames else None, has_metadata)


def top_rows(raw: bytes, frame: int, rows: int, height: int) -> bytes | None:
    """Make the file claim to end soon after so many rows, so that a decoder stops there.

    The result is None if that gains nothing, or if the file is cut short: a decoder has to overlook the data that is
    left over, and would overlook a missing end as well.
    """
    if rows + _MARGIN >= height or not raw.endswith(b"\xff\xd9"):
        return None
    return b"".join([raw[: frame + 1], struct.pack(">H", rows + _MARGIN), memoryview(raw)[frame + 3 :]])
