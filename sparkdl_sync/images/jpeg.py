"""Reads and alters a JPEG's header, without decoding."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

_SCAN = 0xDA
_APP1 = 0xE1
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
# One more block of rows, because colour is interpolated from the rows below.
_MARGIN = 16


class Segment(NamedTuple):
    """A part of the header."""

    marker: int
    start: int  # of its content
    end: int


def segments(raw: bytes) -> Iterator[Segment]:
    """Yield the segments before the first scan."""
    position = 2
    while 0 <= (position := raw.find(b"\xff", position)) < len(raw) - 3 and (marker := raw[position + 1]) != _SCAN:
        if marker in (0, 0xFF):
            position += 1
            continue
        start = position + 4
        position = position + 2 + struct.unpack_from(">H", raw, position + 2)[0]
        yield Segment(marker, start, position)


def huffman_frame(raw: bytes) -> Segment | None:
    """Find the frame's header, unless the file is arithmetic or lossless."""
    frame = next((segment for segment in segments(raw) if segment.marker in _FRAMES), None)
    return frame if frame and frame.marker in _HUFFMAN_FRAMES else None


def has_metadata(raw: bytes) -> bool:
    """Tell whether there is EXIF or XMP, either of which can hold an orientation."""
    return any(segment.marker == _APP1 for segment in segments(raw))


def top_rows(raw: bytes, rows: int, height: int) -> bytes | None:
    """Make the file claim to end soon after so many rows, so that a decoder stops there.

    The result is None if that gains nothing, or if the file is cut short: a decoder has to overlook the data that is
    left over, and would overlook a missing end as well.
    """
    if rows + _MARGIN >= height or not raw.endswith(b"\xff\xd9") or (frame := huffman_frame(raw)) is None:
        return None
    return raw[: frame.start + 1] + struct.pack(">H", rows + _MARGIN) + raw[frame.start + 3 :]
