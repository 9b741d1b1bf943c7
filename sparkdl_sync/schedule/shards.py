"""Decides which images are held out and where files and row groups end, from names and sizes alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.schedule import draws

FILE_BYTES = 64 * 2**20
FILE_ROWS = 16_384
ROW_GROUP_BYTES = 8 * 2**20
_FEWEST_ROWS = 2


def held_out(ids: Sequence[str], labels: Sequence[str], fraction: float, seed: int) -> list[bool]:
    """Pick the same fraction of every class: at least one image, and never a class's last."""
    wanted = {label: min(n - 1, max(1, round(n * fraction))) for label, n in Counter(labels).items()}
    chosen = [False] * len(ids)
    for index in draws.shuffled_names(ids, seed, "hold out"):
        if wanted[labels[index]] > 0:
            wanted[labels[index]] -= 1
            chosen[index] = True
    return chosen


def files(sizes: Sequence[int]) -> list[range]:
    """Cut rows into files of about equal size, each of about FILE_BYTES and FILE_ROWS at most."""
    weights = np.maximum(np.asarray(sizes, np.int64), FILE_BYTES // FILE_ROWS)
    return _even_runs(weights.tolist(), ceil_div(int(weights.sum()), FILE_BYTES))


def row_groups(sizes: Sequence[int], least: int = 1) -> list[range]:
    """Cut a file's rows into groups of one to two times ROW_GROUP_BYTES, or into `least` smaller ones."""
    return _even_runs(sizes, max(1, min(least, len(sizes) // _FEWEST_ROWS), sum(sizes) // ROW_GROUP_BYTES))


def _even_runs(sizes: Sequence[int], count: int) -> list[range]:
    ends = np.cumsum(sizes, dtype=np.int64)
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, count) // count) + 1
    edges = sorted({0, *cuts.tolist(), len(sizes)})
    return list(map(range, edges, edges[1:]))
