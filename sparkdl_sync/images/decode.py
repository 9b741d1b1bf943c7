"""Image bytes to upright 8-bit RGB pixels. Ordinary JPEGs go through libjpeg-turbo, the rest through Pillow."""

from __future__ import annotations

import contextlib
import io
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.errors import UsageError
from sparkdl_sync.images import arrays, jpeg, png

Pixels = NDArray[np.uint8]
MAX_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 256 * 2**20
_JPEG_CHANNELS = {"Gray": 1, "YCbCr": 3, "RGB": 3}
Image.init()
# Pillow knows more formats, some through outside programs that should never see a user's files.
_FORMATS: list[str] = [
    f for f in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000") if f in Image.OPEN
]


class UnreadableImageError(UsageError):
    """The bytes are not an image that can be decoded. The message is the reason."""


class Picture:
    """An image whose upright size is known, and whose pixels are decoded on demand.

    Without `upright`, EXIF orientation is ignored.
    """

    def __init__(self, raw: bytes, *, upright: bool = True) -> None:
        self._raw = raw
        self._pixels: Pixels | None = None
        self.jpeg_channels: int | None = None  # of a JPEG that any decoder reads as grey or RGB
        stored = _plain_jpeg(raw)
        if stored is None:
            pixels, orientation = as_stored(raw)
            self.orientation = orientation if upright else 1
            self._pixels = turned(pixels, self.orientation)
            self.height, self.width = self._pixels.shape[:2]
            return
        self._stored = stored[:2]
        _require_size(*self._stored)
        self._frame, has_metadata = jpeg.read_header(raw)
        self.jpeg_channels = stored[2] if self._frame else None
        self.orientation = _jpeg_orientation(raw) if upright and has_metadata else 1
        is_sideways = self.orientation >= 5
        self.height, self.width = self._stored[::-1] if is_sideways else self._stored

    @property
    def is_plain_jpeg(self) -> bool:
        """Whether any JPEG decoder gives the upright pixels."""
        return self.jpeg_channels is not None and self.orientation == 1

    def check(self) -> None:
        """Read all of the image, making as few pixels as can be. It raises UnreadableImageError."""
        if self._pixels is None:
            try:
                simplejpeg.decode_jpeg(self._raw, "GRAY", min_height=1, min_width=1)
            except ValueError:
                self.pixels(shrink=8)

    def top(self, rows: int) -> Pixels:
        """Decode at least the top so many rows, at full size. Decoding stops below them where it can."""
        if self.is_plain_jpeg and self._frame and (shorter := jpeg.top_rows(self._raw, self._frame, rows, self.height)):
            with contextlib.suppress(ValueError):
                return np.asarray(simplejpeg.decode_jpeg(shorter, "RGB", strict=False))
        return self.pixels()

    def pixels(self, shrink: float = 1) -> Pixels:
        """Decode to height x width x 3. A JPEG may come back up to `shrink` times smaller, which is quicker."""
        if self._pixels is not None:
            return self._pixels
        factor = next(factor for factor in (8, 4, 2, 1) if factor <= max(shrink, 1))
        height, width = (ceil_div(side, factor) if factor > 1 else 0 for side in self._stored)
        try:
            pixels = simplejpeg.decode_jpeg(self._raw, "RGB", min_height=height, min_width=width)
        except ValueError:
            # libjpeg-turbo stops at mere warnings, which many real files cause.
            pixels, _ = as_stored(self._raw)
        return turned(pixels, self.orientation)


def decode_image(raw_bytes: bytes, *, exif_orientation: bool = True) -> Pixels:
    """Decode an image to a height x width x 3 uint8 RGB array, as training sees it.

    Alpha is dropped and 16-bit values are scaled. A model's `exif_orientation` is in its model.json.
    """
    return np.require(Picture(bytes(raw_bytes), upright=exif_orientation).pixels(), requirements=["C", "W"])


def jpeg_channels(raw: bytes) -> int | None:
    """Give a picture's `jpeg_channels`, without decoding a JPEG of any other kind."""
    stored = _plain_jpeg(raw)
    return stored[2] if stored and jpeg.read_header(raw).frame else None


def _plain_jpeg(raw: bytes) -> tuple[int, int, int] | None:
    """Give the height, width and channels of a JPEG in grey or RGB."""
    if not raw.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(raw)
    except (ValueError, KeyError):
        return None
    return (height, width, _JPEG_CHANNELS[colours]) if colours in _JPEG_CHANNELS else None


def _require_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise UnreadableImageError(f"{width} x {height} pixels is past the limit of {MAX_PIXELS:,}")


def as_stored(raw: bytes, *, as_rgb: bool = True) -> tuple[NDArray[Any], int]:
    """Decode without turning, and give the EXIF orientation. Without `as_rgb`, a palette gives its indices."""
    if not raw:
        raise UnreadableImageError("the file is empty")
    try:
        if arrays.is_array(raw):
            return (arrays.pixels if as_rgb else arrays.load)(raw), 1
        if as_rgb and (bare := png.bare_pixels(raw)) is not None:
            return bare, 1
        with Image.open(io.BytesIO(raw), formats=_FORMATS) as image:
            _require_size(image.height, image.width)
            image.load()
            return _rgb(image) if as_rgb else np.asarray(image), _orientation(image)
    except UnidentifiedImageError:
        is_jpeg = raw.startswith(b"\xff\xd8")
        reason = "a damaged or unsupported kind of JPEG" if is_jpeg else "not an image in a supported format"
        raise UnreadableImageError(reason) from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"its size is past the limit of {MAX_PIXELS:,} pixels") from None
    except (UnreadableImageError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders, numpy and zipfile raise many types on damaged files.
        raise UnreadableImageError(str(error) or type(error).__name__) from None


def _rgb(image: Image.Image) -> Pixels:
    if image.mode == "F":
        raise UnreadableImageError("floating-point pixels have no fixed range; save the image with 8 or 16 bits")
    if image.mode.startswith("I"):
        # convert("RGB") would clip these to white.
        grey = (np.asarray(image).clip(0, 65535).astype(np.uint32) + 128) // 257
        return np.repeat(grey.astype(np.uint8)[:, :, None], 3, axis=2)
    image.info.pop("transparency", None)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _jpeg_orientation(raw: bytes) -> int:
    try:
        with Image.open(io.BytesIO(raw), formats=["JPEG"]) as image:
            return _orientation(image)
    except (OSError, ValueError):
        return 1


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Broken metadata does not spoil the pixels.
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def turned(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Turn and mirror stored pixels as an EXIF orientation says."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)
