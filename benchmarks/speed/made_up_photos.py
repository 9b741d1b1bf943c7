"""JPEGs that cost as much to read and decode as ImageNet's: about 500 x 375 pixels and 110 KB."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from deploy.sparkless import write_dataset

_SIZES = [(500, 375), (500, 333), (375, 500)]
_DISTINCT = 192
_VALIDATING = 32


def photograph(seed: int) -> bytes:
    """Make a picture of smooth colours under a grain, which gives the file its size."""
    random = np.random.default_rng(seed)
    width, height = _SIZES[seed % len(_SIZES)]
    colours = Image.fromarray(random.integers(40, 216, (12, 12, 3), np.uint8))
    smooth = np.asarray(colours.resize((width, height), Image.Resampling.BICUBIC))
    grainy = smooth + random.normal(0, 14, (height, width, 1))
    file = io.BytesIO()
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=94)
    return file.getvalue()


def write_photographs(folder: Path, images: int, classes: int) -> tuple[Path, Path]:
    """Give class folders of so many training images, and a dataset of them. The files repeat, as hard links."""
    source = folder / "photos"
    originals = []
    for seed in range(_DISTINCT + _VALIDATING):
        originals.append(folder / f"original-{seed}.jpg")
        originals[-1].write_bytes(photograph(seed))
    splits = {"train": itertools.islice(itertools.cycle(originals[:_DISTINCT]), images), "val": originals[_DISTINCT:]}
    for split, files in splits.items():
        for number, original in enumerate(files):
            link = source / split / f"class-{number % classes:04}" / f"{number}.jpg"
            link.parent.mkdir(parents=True, exist_ok=True)
            os.link(original, link)
    return source / "train", write_dataset(source, folder / "data", _in_threads)


def _in_threads(title: str, unit: str, function: Callable[[Any], Any], items: Sequence[Any], weight: Any) -> list[Any]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))
