"""The binary files of CIFAR-10 and CIFAR-100. Images are stored as PNG."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from sparkdl_sync.errors import UsageError
from sparkdl_sync.images.encode import png
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.spool import Spool
from sparkdl_sync.sources.index.tree import Tree
from sparkdl_sync.sources.layouts.labels import Hints, Labelled, by_split, numbered_by_file, split_in

_PIXEL_BYTES = 3 * 32 * 32


def recognise(tree: Tree, hints: Hints) -> Labelled | None:
    """Find the images of CIFAR's binary files, if the source has them."""
    binary = sorted(file for file in tree.files if file.path.endswith(".bin"))
    ten = [file for file in binary if re.fullmatch(r"(data_batch_\d+|test_batch)\.bin", file.name)]
    hundred = [f for f in binary if f.name in ("train.bin", "test.bin")]
    if not (tree.named("fine_label_names.txt") or all(f.size % (2 + _PIXEL_BYTES) == 0 for f in hundred)):
        hundred = []
    if not ten and not hundred:
        if tree.named("data_batch_1") or (tree.named("meta") and tree.named("train")):
            raise UsageError(f"{tree.root} has CIFAR's Python files, which are pickles. Download the binary version.")
        return None
    if len({file.path.removesuffix(file.name) for file in ten + hundred}) > 1 or (ten and hundred):
        raise UsageError(f"{tree.root} has several sets of CIFAR files. Give the folder of one.")
    kind = "coarse" if (hints.label_column or "").startswith("coarse") else "fine"
    if ten:
        opener = functools.partial(_records, 1, 0)
        description = "CIFAR-10's binary files"
        names_file = "batches.meta.txt"
    else:
        opener = functools.partial(_records, 2, ["coarse", "fine"].index(kind))
        description = f"CIFAR-100's binary files, with {kind} labels"
        names_file = f"{kind}_label_names.txt"
    files = ten or hundred
    contents = zip(files, tree.open_all(files, opener), strict=True)
    splits = by_split((split_in(file.name), image) for file, images in contents for image in images)
    return numbered_by_file(Labelled(description, splits), tree, names_file)


def _records(label_bytes: int, chosen: int, file: File, stream: BinaryIO, spool: Spool) -> Iterator[File]:
    """Yield a file's images. Each record starts with `label_bytes` labels, of which `chosen` is the one to use."""
    size = label_bytes + _PIXEL_BYTES
    if file.size % size:
        raise UsageError(f"{file.path} is cut short: its size is no multiple of {size:,} bytes. Download it again.")
    for number in range(file.size // size):
        record = np.frombuffer(stream.read(size), np.uint8)
        pixels = record[label_bytes:].reshape(3, 32, 32).transpose(1, 2, 0)
        yield spool.add(f"{file.path}#{number}", png(pixels), str(record[chosen]))
