"""Reads and alters a JPEG's header, without decoding."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

_SCAN = 0xDA
_APP1 = 0xE1
# One more block of rows, because colour is interpolated from the rows below.
_MARGIN = 16


class Segment(NamedTuple):
    marker: int
    start: int  # of its content
    end: int


def segments(raw: bytes) -> Iterator[Segment]:
    """Those before the first scan."""
    position = 2
    while 0 <= (position := raw.find(b"\xff", position)) < len(raw) - 3 and (marker := raw[position + 1]) != _SCAN:
        if marker in (0, 0xFF):
            position += 1
            continue
        start = position + 4
        position = position + 2 + struct.unpack_from(">H", raw, position + 2)[0]
        yield Segment(marker, start, position)


def huffman_frame(raw: bytes) -> Segment | None:
    """The frame's header, unless the file is arithmetic or lossless."""
    frame = next((s for s in segments(raw) if 0xC0 <= s.marker <= 0xCF and s.marker not in (0xC4, 0xC8, 0xCC)), None)
    return frame if frame and frame.marker <= 0xC2 else None


def has_metadata(raw: bytes) -> bool:
    """EXIF or XMP, either of which can hold an orientation."""
    return any(segment.marker == _APP1 for segment in segments(raw))


def top_rows(raw: bytes, rows: int, height: int) -> bytes | None:
    """The same file, claiming to end soon after so many rows, where a decoder then stops. None if that gains nothing.

    A decoder has to overlook the data that is left over, and would overlook a missing end as well.
    """
    if rows + _MARGIN >= height or not raw.endswith(b"\xff\xd9") or (frame := huffman_frame(raw)) is None:
        return None
    return raw[: frame.start + 1] + struct.pack(">H", rows + _MARGIN) + raw[frame.start + 3 :]
