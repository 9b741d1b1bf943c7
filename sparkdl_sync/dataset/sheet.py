"""Draws sample images with their labels. A wrong label is easy to see, and hard to find any other way."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.columns.image import ImageColumn
from sparkdl_sync.columns.schema import LABEL
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.errors import UsageError
from sparkdl_sync.images.decode import decode_image
from sparkdl_sync.storage import Location

_COLUMNS = 8
_ROWS = 3
_SIDE = 144
_GAP = 8
_LINE = 22
_WIDTH = _COLUMNS * (_SIDE + _GAP) + _GAP


def draw_sheet(dataset: Location, manifest: Manifest, kind: str) -> bytes:
    """Draw up to 24 images of each split, spread over its first row group. `kind` is PNG or JPEG."""
    image = manifest.schema.image
    if image is None or not manifest.schema.is_image_classes:
        raise UsageError(f"{dataset} is not one of images with a class each, so it has no sheet.")
    samples = {name: _samples(dataset, manifest, image, name) for name in manifest.splits}
    rows = sum(ceil_div(len(some), _COLUMNS) for some in samples.values())
    sheet = Image.new("RGB", (_WIDTH, _height(rows, len(samples))), "white")
    top = _GAP
    font = ImageFont.load_default(13)
    pen = ImageDraw.Draw(sheet)
    names = manifest.class_names or manifest.classes
    for split, some in samples.items():
        pen.text((_GAP, top), f"{split}: {manifest.splits[split].rows:,} images", "black", ImageFont.load_default(18))
        top += _LINE + _GAP
        for number, (raw, label) in enumerate(some):
            x = _GAP + number % _COLUMNS * (_SIDE + _GAP)
            y = top + number // _COLUMNS * (_SIDE + _LINE + _GAP)
            picture = Image.fromarray(decode_image(raw, exif_orientation=image.exif_orientation))
            sheet.paste(ImageOps.pad(picture, (_SIDE, _SIDE), color="#eeeeee"), (x, y))
            text = " ".join(names[label].split())[:60]
            while pen.textlength(text, font) > _SIDE:
                text = f"{text[:-4]}..."
            pen.text((x, y + _SIDE + 3), text, "black", font)
        top += ceil_div(len(some), _COLUMNS) * (_SIDE + _LINE + _GAP)
    buffer = io.BytesIO()
    sheet.save(buffer, kind)
    return buffer.getvalue()


def _height(rows: int, splits: int) -> int:
    return rows * (_SIDE + _LINE + _GAP) + splits * (_LINE + _GAP) + _GAP


def _samples(dataset: Location, manifest: Manifest, image: ImageColumn, name: str) -> list[tuple[bytes, int]]:
    split = manifest.splits[name]
    reader = SplitReader(dataset, manifest, name, [image.stored, LABEL])
    chosen = np.unique(np.linspace(0, split.group_rows[0] - 1, _COLUMNS * _ROWS).round().astype(np.int64))
    rows = reader.rows_at(chosen.tolist())
    return sorted(zip(rows[image.stored], rows[LABEL].to_pylist(), strict=True), key=lambda row: row[1])
