"""Decides the bytes that are stored for an image: its own, unless it is odd or too large."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from sparkdl_sync.images.decode import Picture, Pixels, jpeg_channels

_JPEG_QUALITY = 90
_PNG_CHANNELS = {0: 1, 2: 3, 3: 3}  # The colour types are grey, RGB and palette.
_WEBP_ALPHA = 0x10
_WEBP_ANIMATION = 0x02


@dataclass(frozen=True)
class Storing:
    """How a dataset stores its images."""

    exif_orientation: bool = True
    max_side: int | None = None
    keep_grey: bool = False


class Stored(NamedTuple):
    """An image as a dataset holds it."""

    content: bytes
    shorter_side: int


def png(pixels: Pixels) -> bytes:
    """Encode pixels as PNG."""
    buffer = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(pixels)).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def stored(raw: bytes, storing: Storing) -> Stored:
    """Check a whole image, as cheaply as its format allows, and give what to store. It raises UnreadableImageError."""
    picture = Picture(raw, upright=storing.exif_orientation)
    channels = picture.jpeg_channels or plain_channels(raw)
    sides = (picture.width, picture.height)
    grey = channels == 1 and storing.keep_grey
    shrink = max(sides) / storing.max_side if storing.max_side else 1
    if shrink <= 1 and (channels == 3 or grey):
        picture.check()
        return Stored(raw, min(sides))
    pixels = picture.pixels(shrink=shrink / 2)
    if shrink > 1:
        sides = (max(1, round(sides[0] / shrink)), max(1, round(sides[1] / shrink)))
        pixels = np.asarray(Image.fromarray(pixels).resize(sides, Image.Resampling.BICUBIC))
    pixels = pixels[:, :, 0] if grey else pixels
    if shrink <= 1 or raw.startswith(b"\x89PNG"):
        return Stored(png(pixels), min(sides))
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return Stored(buffer.getvalue(), min(sides))


def plain_channels(raw: bytes) -> int | None:
    """Give 1 or 3 for an image that Petastorm's decoder, OpenCV, reads as 8-bit grey or RGB, and otherwise None."""
    if raw.startswith(b"\xff\xd8"):
        return jpeg_channels(raw)  # OpenCV is not always built to read arithmetic or lossless JPEG.
    if raw.startswith(b"\x89PNG") and len(raw) > 26:
        bit_depth = raw[24]
        colour_type = raw[25]
        is_transparent_or_animated = re.search(b"tRNS|acTL", raw[: raw.find(b"IDAT")])
        return None if bit_depth > 8 or is_transparent_or_animated else _PNG_CHANNELS.get(colour_type)
    if raw.startswith(b"BM"):
        has_usual_header = raw[14:18] == b"\x28\0\0\0"
        has_24_bits = raw[28:30] == b"\x18\0"
        return 3 if has_usual_header and has_24_bits else None
    if raw[8:16] == b"WEBPVP8X":
        return None if len(raw) < 21 or raw[20] & (_WEBP_ALPHA | _WEBP_ANIMATION) else 3
    if raw[8:16] == b"WEBPVP8L":
        return None if len(raw) < 25 or raw[24] & _WEBP_ALPHA else 3
    return 3 if raw[8:16] == b"WEBPVP8 " else None
