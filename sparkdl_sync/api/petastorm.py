"""Petastorm's own reader, with the `petastorm` extra."""

from __future__ import annotations

import importlib.util
from importlib import metadata
from typing import Any

from sparkdl_sync.data.dataset.manifest import read_manifest
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import PathLike, locate

_LAST_PYARROW = 14


def require_petastorm() -> None:
    arrow = metadata.version("pyarrow")
    if not all(map(importlib.util.find_spec, ("petastorm", "cv2"))) or int(arrow.partition(".")[0]) > _LAST_PYARROW:
        raise UsageError(
            f"This needs Petastorm, OpenCV and pyarrow {_LAST_PYARROW} (here it is {arrow}). "
            'In a new environment, run: pip install ".[petastorm]"'
        )


def petastorm_reader(dataset: PathLike, split: str = "train", **options: Any) -> Any:
    """Open a split with Petastorm's `make_reader`, which takes the options. Its rows have `id`, `image` and `label`."""
    folder = locate(dataset)
    splits = read_manifest(folder).splits
    if split not in splits:
        raise UsageError(f"{folder} has no split '{split}'. It has: {', '.join(splits)}.")
    require_petastorm()
    from petastorm import make_reader

    return make_reader(f"{folder.scheme}://{folder.authority}{folder.path}/{split}", **options)
