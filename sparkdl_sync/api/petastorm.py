"""Petastorm's own reader, with the `petastorm` extra."""

from __future__ import annotations

from typing import Any

from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.driver.preparation import require_petastorm
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import PathLike, locate


def petastorm_reader(dataset: PathLike, split: str = "train", **options: Any) -> Any:
    """Open a split with Petastorm's `make_reader`, which takes the options. Its rows have `id`, `image` and `label`."""
    folder = locate(dataset)
    splits = read_manifest(folder).splits
    if split not in splits:
        raise UsageError(f"{folder} has no split '{split}'. It has: {', '.join(splits)}.")
    require_petastorm()
    from petastorm import make_reader

    return make_reader(f"{folder.scheme}://{folder.authority}{folder.path}/{split}", **options)
