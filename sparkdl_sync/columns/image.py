"""Images: encoded ones, their paths, or the structs in which Spark and Hugging Face keep them."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays, hashing
from sparkdl_sync.columns.arrays import Problems
from sparkdl_sync.columns.column import Cells, Column, Names, Reading
from sparkdl_sync.columns.declared import Declared
from sparkdl_sync.columns.encoder import Encoder, Loading, OnnxInput, Rows
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.errors import UsageError
from sparkdl_sync.images.decode import MAX_IMAGE_BYTES, Picture, UnreadableImageError
from sparkdl_sync.images.encode import png
from sparkdl_sync.storage import locate

# An image in a file travels as its path, and is read again when its row group is written.
_STAGED = pa.struct(
    {"bytes": pa.binary(), "path": pa.string(), "hash": pa.int64(), "size": pa.int64(), "side": pa.int64()}
)
_MADE_UP_SIDE = 100


@dataclass(frozen=True)
class Image(Declared):
    """A column of encoded images, or of their paths. The model gets them as the `image` settings prepare them."""

    def described(self, names: Names, number: int, profile: Profile) -> Column:
        return ImageColumn(**names)


class ImageColumn(Column):
    reads_files = True

    kind: str = "image"
    exif_orientation: bool = True
    sides: tuple[int, int, int] = (0, 0, 0)  # the least, the median and the greatest of the shorter sides in training
    max_side: int | None = None  # of the longer side, if larger images were scaled down
    is_grey: bool = False  # whether grey images are stored with one channel

    def fields(self) -> list[pa.Field]:
        return [pa.field(self.stored, pa.binary(), nullable=False)]

    def read(self, cells: Cells) -> Reading:
        contents = []
        problems: Problems = {}
        for row, cell in enumerate(self._cells(cells)):
            try:
                contents.append(self.content(cell))
            except UnreadableImageError as error:
                contents.append(b"")
                problems[row] = str(error)
        return Reading(pa.array(contents, pa.large_binary()), problems)

    def check(self, content: bytes) -> int:
        """Read all of an image, and give its shorter side. It raises UnreadableImageError."""
        picture = Picture(content)
        picture.check()
        return int(min(picture.height, picture.width))

    def _cells(self, cells: Cells) -> list[Any]:
        given = cells[self.source]
        self.require(holds_images(given.type) or arrays.is_text(given.type), given.type, "images or paths")
        return list(given.to_pylist())

    def content(self, cell: Any) -> bytes:
        """Give the bytes that a cell holds or names. It raises UnreadableImageError."""
        content, path = image_in(cell)
        if content is not None:
            return content
        if not path:
            raise UnreadableImageError(f"{self.source} is null")
        try:
            info = locate(path).info()
            if info is not None and info.size > MAX_IMAGE_BYTES:
                raise UsageError(f"{info.size:,} bytes is past the limit of {MAX_IMAGE_BYTES:,}")
            return locate(path).read()
        except (FileNotFoundError, PermissionError, IsADirectoryError, UsageError) as error:
            raise UnreadableImageError(str(error)) from None

    def stored_rows(self, values: pa.Array) -> Rows:
        return {self.stored: values.to_pylist()}

    def cells_of(self, rows: Rows) -> dict[str, pa.Array]:
        return {self.source: pa.array(rows[self.stored], pa.binary())}

    def made_up(self, rows: int) -> Rows:
        noise = np.random.default_rng(0).integers(256, size=(rows, _MADE_UP_SIDE, _MADE_UP_SIDE, 3), dtype=np.uint8)
        return {self.stored: list(map(png, noise))}

    def staged(self, cells: Cells) -> Reading:
        """An image that cannot be decoded is found now, and not in some later step."""
        staged = []
        problems: Problems = {}
        for row, cell in enumerate(self._cells(cells)):
            path = cell.strip() if isinstance(cell, str) else None
            try:
                content = self.content(cell)
                side = self.check(content)
            except UnreadableImageError as error:
                content, side = b"", 0
                what = f"has the image {path}, which" if path else "has an image that"
                problems[row] = str(error) if cell is None else f"{self.source} {what} cannot be read ({error})"
            staged.append((None if path else content, path, hashing.of_bytes(content) >> 1, len(content), side))
        return Reading(pa.array(staged, _STAGED), problems)

    def unstaged(self, values: pa.Array) -> Rows:
        contents = list(map(self.content, values.to_pylist()))
        for content, cell in zip(contents, values, strict=True):
            if cell["path"].is_valid and hashing.of_bytes(content) >> 1 != cell["hash"].as_py():
                raise UsageError(f"{cell['path']} changed while it was being read. Repeat the command.")
        return {self.stored: contents}

    def hashes(self, staged: pa.Array) -> hashing.Hashes:
        return hashing.hashes_of(staged.field("hash"))

    def row_bytes(self, staged: pa.Array) -> NDArray[np.int64]:
        return np.asarray(staged.field("size"), np.int64) + 4

    def sampled(self, staged: pa.Array) -> pa.Array | None:
        return staged.field("side")

    def fitted(self, sample: pa.Array | None, extremes: Mapping[str, float]) -> Self:
        return self if sample is None else self.changed(sides=spread_of(sample.to_pylist()))

    def encoder(self, loading: Loading) -> Encoder:
        from sparkdl_sync.columns.image_encoder import ImageEncoder

        return ImageEncoder(self.stored, loading, upright=self.exif_orientation)

    def onnx_input(self, name: str, loading: Loading, example: Rows) -> OnnxInput:
        from sparkdl_sync.columns.image_encoder import ImageEncoder

        return ImageEncoder(self.stored, loading, upright=self.exif_orientation).onnx_input(name, example)


def spread_of(sides: Iterable[int]) -> tuple[int, int, int]:
    """Give the least, the median and the greatest."""
    ordered = sorted(sides)
    return ordered[0], statistics.median_low(ordered), ordered[-1]


def holds_images(kind: pa.DataType) -> bool:
    """Tell whether a type is bytes, or Hugging Face's or Spark's struct for an image."""
    if pa.types.is_struct(kind):
        fields = {field.name for field in kind}
        return "bytes" in fields or {"data", "height", "width", "nChannels"} <= fields
    return arrays.is_binary(kind)


def image_in(value: Any) -> tuple[bytes | None, str | None]:
    """Give a cell's encoded image and its path. Either may be missing."""
    if not isinstance(value, dict):
        return (None, value) if isinstance(value, str) else (value, None)
    if "bytes" in value:
        return value["bytes"], value.get("path")
    if value["data"] is None:
        return None, None
    height = int(value["height"])
    width = int(value["width"])
    channels = int(value["nChannels"])
    if min(height, width, channels) < 1 or len(value["data"]) != height * width * channels:
        return b"Spark could not decode it", value.get("origin")
    pixels = np.frombuffer(value["data"], np.uint8).reshape(height, width, channels)
    # Spark's order is blue, green, red and alpha.
    return png(pixels[:, :, 0] if channels < 3 else pixels[:, :, 2::-1]), value.get("origin")
