"""IDX files, the format of MNIST and its relatives, plain or gzipped. Images are stored as PNG."""

from __future__ import annotations

import contextlib
import gzip
import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, cast

import numpy as np

from sparkdl_sync.errors import UsageError
from sparkdl_sync.images.encode import png
from sparkdl_sync.sources.index.archives import require_no_bomb
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.spool import Spool, read_exactly
from sparkdl_sync.sources.index.tree import Tree
from sparkdl_sync.sources.layouts.labels import SPLIT_NAMES, Hints, Labelled, numbered_by_file

MAX_IMAGES = 20_000_000
MAX_SIDE = 4096
_IMAGES = re.compile(r"(?:.*[-_/])?(train|t10k|test|val|valid|validation)[-_]images[-._]idx3[-_]ubyte(\.gz)?", re.I)


def recognise(tree: Tree, hints: Hints) -> Labelled | None:
    """Find the images and labels of IDX files, if the source has them."""
    related = {file.path: file for file in tree.files if "idx" in file.path.lower()}
    images: dict[str, File] = {}
    # Sorted names put a plain file before its gzipped twin.
    for path in sorted(related):
        if match := _IMAGES.fullmatch(path):
            first = images.setdefault(SPLIT_NAMES[match[1].lower()], related[path])
            if first.name not in (related[path].name, related[path].name.removesuffix(".gz")):
                raise UsageError(f"{tree.root} has both {first.path} and {path}. Keep one dataset in a folder.")
    if not images:
        return None
    if "train" not in images:
        raise UsageError(f"{tree.root} has IDX files, but none for training, such as train-images-idx3-ubyte.gz.")
    labels = {split: _labels(tree, file, related) for split, file in images.items()}
    tree.consulted.update(related)
    splits = {}
    for (split, file), found in zip(images.items(), tree.open_all(list(images.values()), _images), strict=True):
        if len(found) != len(labels[split]):
            raise UsageError(f"{file.path} has {len(found):,} images, but there are {len(labels[split]):,} labels.")
        splits[split] = [image._replace(label=str(label)) for image, label in zip(found, labels[split], strict=True)]
    return numbered_by_file(Labelled("IDX files", splits), tree)


def _labels(tree: Tree, images: File, related: dict[str, File]) -> bytes:
    plain = re.sub(r"images(.)idx3", r"labels\1idx1", images.path).removesuffix(".gz")
    file = related.get(plain) or related.get(f"{plain}.gz")
    if file is None:
        raise UsageError(f"{images.path} has no labels beside it. Add {plain} or {plain}.gz.")
    with _open(file, io.BytesIO(tree.read(file, 2 * MAX_IMAGES)), dimensions=1) as (stream, (count,)):
        return read_exactly(stream, count)


def _images(file: File, stored: BinaryIO, spool: Spool) -> Iterator[File]:
    with _open(file, stored, dimensions=3) as (stream, (count, height, width)):
        require_no_bomb(file, count * height * width)
        for number in range(count):
            pixels = np.frombuffer(read_exactly(stream, height * width), np.uint8).reshape(height, width)
            yield spool.add(f"{file.path}#{number}", png(pixels))
        stream.read(1)  # gzip checks its checksum on reaching the end.


@contextlib.contextmanager
def _open(file: File, stored: BinaryIO, dimensions: int) -> Iterator[tuple[BinaryIO, tuple[int, ...]]]:
    """Give the file, unzipped and past its header, and its sizes."""
    try:
        zipped = stored.read(2) == b"\x1f\x8b"
        stored.seek(0)
        stream = cast(BinaryIO, gzip.GzipFile(fileobj=stored)) if zipped else stored
        magic, *sizes = struct.unpack(f">{1 + dimensions}I", read_exactly(stream, 4 + 4 * dimensions))
        if magic != 0x800 + dimensions:
            raise UsageError(f"{file.path} is not an IDX file of bytes in {dimensions} dimensions.")
        if not 0 < sizes[0] <= MAX_IMAGES or not all(0 < side <= MAX_SIDE for side in sizes[1:]):
            raise UsageError(
                f"{file.path} has the shape {sizes}. The limits are 1 to {MAX_IMAGES:,} images, "
                f"and {MAX_SIDE} pixels a side."
            )
        yield stream, tuple(sizes)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise UsageError(f"{file.path} is cut short or damaged. Download it again.") from None
