"""Hands a small PNG straight to Pillow's decoder. Opening it as a file would take several times as long as decoding."""

from __future__ import annotations

import struct
import zlib

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_SIGNATURE = b"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR"
_END = b"\x00\x00\x00\x00IEND\xaeB`\x82"
# What follows: the width, the height, the kind of pixels, a checksum, and the next chunk's length and name.
_HEADER = struct.Struct(">II5sII4s")
_DATA_START = len(_SIGNATURE) + _HEADER.size
_MODES = {b"\x08\x00\x00\x00\x00": "L", b"\x08\x02\x00\x00\x00": "RGB"}  # of 8 bits, and not interlaced
_MOST_PIXELS = 128 * 128


def bare_pixels(raw: bytes) -> NDArray[np.uint8] | None:
    """Decode a sound PNG that has one chunk of grey or RGB pixels and no other, or give None."""
    if not (raw.startswith(_SIGNATURE) and raw.endswith(_END) and len(raw) > _DATA_START):
        return None
    width, height, kind, checksum, length, chunk = _HEADER.unpack_from(raw, len(_SIGNATURE))
    is_bare = chunk == b"IDAT" and len(raw) == _DATA_START + length + 4 + len(_END)
    if not (is_bare and kind in _MODES and 0 < width * height <= _MOST_PIXELS and zlib.crc32(raw[12:29]) == checksum):
        return None
    mode = _MODES[kind]
    image = Image.frombytes(mode, (width, height), raw[_DATA_START : _DATA_START + length], "zip", mode)
    return np.frombuffer(bytearray(image.convert("RGB").tobytes()), np.uint8).reshape(height, width, 3)
