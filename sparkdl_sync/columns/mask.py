"""Masks, which give each pixel of an image a class."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import PIL.Image
import pyarrow as pa
from numpy.typing import NDArray
from PIL.PngImagePlugin import PngInfo

from sparkdl_sync.columns import arrays, hashing
from sparkdl_sync.columns.arrays import Problems, UnreadableCellError
from sparkdl_sync.columns.column import Cells, Column, Names, Reading, text_bytes
from sparkdl_sync.columns.declared import Declared
from sparkdl_sync.columns.encoder import Encoder, Load, Loading, Rows
from sparkdl_sync.columns.image import ImageColumn, holds_images
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.errors import UsageError
from sparkdl_sync.images.decode import Picture, UnreadableImageError, as_stored, turned

_STAGED = pa.struct(
    {
        "bytes": pa.binary(),
        "hash": pa.int64(),
        "most": pa.int64(),
        "has_grey": pa.bool_(),
        "palette": pa.list_(pa.list_(pa.int64())),
    }
)
_WHITE = 255
_WITH_PALETTES = ("PNG", "GIF", "BMP", "TIFF")
_JPEG = b"\xff\xd8"
# Values are stored in 16 bits, where a negative ignored one wraps round.
_VALUES = 2**16
# A stored mask notes its image's size under this key, because the image's crop follows from that.
_IMAGE_SIZE = "image size"
_ONE_PALETTE = "save all masks with one palette, or in grey with each pixel's class"
# Pairs of an index and its colour, as 0xRRGGBB.
Palette = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Mask(Declared):
    """A column of masks: encoded images, their paths, or arrays of rows. They move with the first `Image`.

    `ignore` is the value of the pixels that do not count. `upright` says whether masks were drawn on their photos
    as EXIF orientation shows them, or as they are stored. It is needed only where their shapes do not tell.
    """

    can_be_label = True

    ignore: int | None = None
    upright: bool | None = None

    def __post_init__(self) -> None:
        if self.ignore is not None and (type(self.ignore) is not int or abs(self.ignore) >= _VALUES):
            raise UsageError(f"ignore is {self.ignore!r}; use one whole number, such as 255 or -1.")

    def described(self, names: Names, number: int, profile: Profile) -> Column:
        return MaskColumn(**names, ignore=self.ignore, upright=self.upright)


class MaskColumn(Column):
    """It is stored upright, at its own resolution."""

    of_spelling = frozenset({"image", "upright", "palette"})
    reads_files = True
    is_map = True

    kind: str = "mask"
    ignore: int | None = None
    upright: bool | None = None
    image: str = ""  # the user's column of images
    most: int = 0  # the greatest class that occurs
    white_is_one: bool = False  # whether it has only 0 and 255, which are the classes 0 and 1
    classes: int | None = None  # the model's
    palette: tuple[tuple[int, int], ...] = ()  # of the indices that occur in files with a palette

    @property
    def ignored(self) -> int | None:
        return self.ignore

    def beside(self, features: Sequence[Column]) -> Self:
        images = [feature.source for feature in features if isinstance(feature, ImageColumn)]
        if not images:
            raise UsageError(f"The mask {self.source} needs its image among the features. Name that with sds.Image.")
        return self.changed(image=images[0])

    def for_classes(self, classes: int) -> Self:
        if self.most >= classes:
            raise UsageError(
                f"The mask {self.source} has values up to {self.most}, and the model has the classes 0 to "
                f"{classes - 1}. Give it more outputs; or, if such pixels do not count, set ignore={self.most}."
            )
        if not self.most:
            advice = " If 255 marks the object, leave ignore out." if self.ignore == _WHITE else ""
            raise UsageError(f"The mask {self.source} has no class but 0, so there is nothing to learn.{advice}")
        return self.changed(classes=classes)

    def fields(self) -> list[pa.Field]:
        return [pa.field(self.stored, pa.binary(), nullable=False)]

    def read(self, cells: Cells) -> Reading:
        staged, problems = self.staged(cells)
        return Reading(staged.field("bytes"), problems)

    def stored_rows(self, values: pa.Array) -> Rows:
        return {self.stored: values.to_pylist()}

    def cells_of(self, rows: Rows) -> dict[str, pa.Array]:
        return {self.source: pa.array(rows[self.stored], pa.binary())}

    def made_up(self, rows: int) -> Rows:
        return {self.stored: [_encoded(np.zeros((1, 1)), (1, 1))] * rows}

    def staged(self, cells: Cells) -> Reading:
        given = cells[self.source]
        depth, element = arrays.nesting(given.type)
        is_array = depth in (2, 3) and arrays.is_numeric(element)
        fits = is_array or holds_images(given.type) or arrays.is_text(given.type)
        self.require(fits, given.type, "images, paths or arrays of rows")
        staged = []
        problems: Problems = {}
        for row, cell in enumerate(given):
            try:
                staged.append(
                    self._staged(cell.as_py(), cells[self.image][row].as_py() if self.image in cells else None)
                )
            except (UnreadableCellError, UnreadableImageError) as error:
                staged.append((b"", 0, 0, False, ()))
                what = f"has the mask {cell}, which" if arrays.is_text(given.type) else "has a mask that"
                why = error if isinstance(error, UnreadableCellError) else f"cannot be read ({error})"
                problems[row] = f"{self.source} {what} {why}" if cell.is_valid else f"{self.source} is null"
        return Reading(pa.array(staged, _STAGED), problems)

    def _staged(self, cell: Any, image: Any) -> tuple[bytes, int, int, bool, Palette]:
        files = ImageColumn(name=self.name, source=self.source, stored=self.stored)
        content = b"" if isinstance(cell, list) else files.content(cell)
        if content.startswith(_JPEG):
            raise UnreadableCellError("is a JPEG, which blurs its classes (save the original as a PNG)")
        given, orientation = (cell, 1) if isinstance(cell, list) else as_stored(content, as_rgb=False)
        values = turned(_plane(given), orientation)
        size = values.shape
        if image is not None:
            picture = Picture(files.content(image))
            values = self._on(picture, values, upright=True if orientation > 1 else self.upright)
            size = (picture.height, picture.width)
        found = np.setdiff1d(values, [] if self.ignore is None else [self.ignore])
        if self.white_is_one and not set(found) <= {0, _WHITE}:
            raise UnreadableCellError("has values besides 0 and 255, which were the classes in training,")
        known = np.where(found == _WHITE, 1, found) if self.white_is_one else found
        limit = self.classes or _VALUES // 2
        if len(unknown := known[(known < 0) | (known >= limit)]):
            raise UnreadableCellError(f"holds {unknown[0]:g}, neither the ignored value nor a class below {limit},")
        palette = _palette(content, found.astype(np.int64))
        if clash := _clash([*self.palette, *palette]):
            raise UnreadableCellError(f"has another palette than in training, with {clash} ({_ONE_PALETTE}),")
        digest = hashing.of_bytes(np.array([*size, *values.shape]).tobytes() + values.tobytes()) >> 1
        return _encoded(values, size), digest, int(found.max(initial=0)), not set(found) <= {0, _WHITE}, palette

    @staticmethod
    def _on(picture: Picture, values: NDArray[np.int64], *, upright: bool | None) -> NDArray[np.int64]:
        """Lay a mask on its upright image. Either side of the smaller may have been rounded."""
        ways = [] if upright is False else [values]
        if upright is False or (upright is None and picture.orientation > 1):
            ways.append(turned(values, picture.orientation))
        slack = max(picture.height, picture.width, *values.shape)
        fitting = [way for way in ways if abs(way.shape[0] * picture.width - way.shape[1] * picture.height) < slack]
        if not fitting:
            height, width = ways[0].shape
            raise UnreadableCellError(
                f"is {height} x {width}, another aspect than its image's {picture.height} x {picture.width},"
            )
        if len(fitting) > 1:
            raise UnreadableCellError(
                "may have been drawn on its photo as EXIF turns it (give sds.Mask upright=True), "
                "or as it is stored (upright=False),"
            )
        return fitting[0]

    def unstaged(self, values: pa.Array) -> Rows:
        return self.stored_rows(values.field("bytes"))

    def hashes(self, staged: pa.Array) -> hashing.Hashes:
        return hashing.hashes_of(staged.field("hash"))

    def row_bytes(self, staged: pa.Array) -> NDArray[np.int64]:
        return text_bytes(staged.field("bytes")) + 4

    def extremes(self, staged: pa.Array) -> dict[str, float]:
        pairs = {f"{index}:{colour}": 1 for index, colour in staged.field("palette").flatten().to_pylist()}
        return pairs | {name: max(staged.field(name).to_pylist(), default=0) for name in ("most", "has_grey")}

    def fitted(self, sample: pa.Array | None, extremes: Mapping[str, float]) -> Self:
        pairs = (name.split(":") for name in extremes if ":" in name)
        palette = tuple(sorted((int(index), int(colour)) for index, colour in pairs))
        if clash := _clash(palette):
            raise UsageError(f"The palettes of the masks in {self.source} disagree, with {clash}: {_ONE_PALETTE}.")
        white_is_one = extremes["most"] == _WHITE and not extremes["has_grey"]
        most = 1 if white_is_one else int(extremes["most"])
        return self.changed(most=most, white_is_one=white_is_one, palette=palette)

    def encoder(self, loading: Loading) -> Encoder:
        if any(loading.transforms):
            raise UsageError(
                f"A transform could move the images, and not the mask {self.source}. "
                "Leave it out, and use the image settings: size, mean, std and augment."
            )
        return _MaskEncoder(self, loading)


class _MaskEncoder(Encoder):
    """Gives int64 of rows x height x width. What moves into view is the ignored value, or else 0."""

    is_light = False

    def __init__(self, column: MaskColumn, loading: Loading) -> None:
        self.columns = (column.stored,)
        self.sample_bytes = 8 * loading.image.shape[0] * loading.image.shape[1]
        self._column = column
        self._loading = loading

    def loader(self, samples: int, *, training: bool) -> Load:
        import torch

        from sparkdl_sync.images.pipelines import View

        view = View(self._loading.image, self._loading.seed, training)
        ignore = self._column.ignore or 0

        def load(planned: Any, rows: Rows) -> torch.Tensor:
            values = view.of_maps(planned, list(map(_decoded, rows[self._column.stored])), ignore % _VALUES)
            values[values == ignore % _VALUES] = ignore
            if self._column.white_is_one:
                values[values == _WHITE] = 1
            return torch.from_numpy(values)

        return load


def _plane(given: Any) -> NDArray[np.int64]:
    """Give one whole number for each pixel. A second or a fourth channel is alpha."""
    try:
        values = np.asarray(given, np.float64 if isinstance(given, list) else None)
    except ValueError:
        raise UnreadableCellError("has rows of different lengths") from None
    if values.ndim not in (2, 3) or not values.size or np.atleast_3d(values).shape[2] > 4:
        raise UnreadableCellError(f"has the shape {values.shape}, and not that of rows of pixels,")
    if values.dtype.kind not in "biu" and (values.dtype.kind != "f" or (values % 1 != 0).any()):
        raise UnreadableCellError("holds values that are not whole numbers")
    planes = np.atleast_3d(values)
    if planes.shape[2] >= 3 and (planes[:, :, :3] != planes[:, :, :1]).any():
        raise UnreadableCellError("has colours (save each pixel's class instead, in a grey or a palette PNG)")
    return planes[:, :, 0].astype(np.int64)


def _palette(content: bytes, indices: NDArray[np.int64]) -> Palette:
    """Give the colours of the indices in use. Those that the palette repeats, such as its filling, tell nothing."""
    try:
        with PIL.Image.open(io.BytesIO(content), formats=_WITH_PALETTES) as image:
            entries = image.getpalette() if image.mode in ("P", "PA") else None
    except PIL.UnidentifiedImageError:
        return ()
    colours = (np.reshape(entries or [], (-1, 3)) @ [2**16, 2**8, 1]).astype(int).tolist()
    used = [index for index in indices.tolist() if index < len(colours)]
    return [(index, colours[index]) for index in used if colours.index(colours[index]) == index]


def _clash(palette: Palette) -> str | None:
    """Find an index with two colours, or a colour with two indices. Either may then be what marks a class."""
    colours: dict[int, int] = {}
    indices: dict[int, int] = {}
    for index, colour in palette:
        if colours.setdefault(index, colour) != colour:
            return f"the index {index} as both #{colours[index]:06x} and #{colour:06x}"
        if indices.setdefault(colour, index) != index:
            return f"the colour #{colour:06x} as both the index {indices[colour]} and {index}"
    return None


def _encoded(values: NDArray[Any], image_size: Sequence[int]) -> bytes:
    notes = PngInfo()
    notes.add_text(_IMAGE_SIZE, " ".join(map(str, image_size)))
    buffer = io.BytesIO()
    PIL.Image.fromarray(values.astype(np.uint16)).save(buffer, "PNG", pnginfo=notes, compress_level=3)
    return buffer.getvalue()


def _decoded(stored: bytes) -> tuple[NDArray[Any], tuple[int, int]]:
    with PIL.Image.open(io.BytesIO(stored), formats=["PNG"]) as image:
        height, width = map(int, image.info[_IMAGE_SIZE].split())
        return np.asarray(image), (height, width)
