"""Chooses a few rows that are as unlike as can be seen without a model, such as the shortest and the longest."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.encoder import Rows

ROWS_READ = 1024  # to choose from


def unlike_rows(rows: Rows, count: int) -> list[int]:
    """Give the numbers of some rows, from the shortest to the longest, or else in the order of the last column."""
    columns = list(rows.values())[::-1]
    traits = [*map(_lengths, columns), *(trait for column in columns for trait in _contents(column))]
    varied = [trait for trait in traits if trait.min() < trait.max()]
    extremes = [int(row) for trait in varied for row in (trait.argmin(), trait.argmax())]
    chosen = list(dict.fromkeys([*extremes, *range(len(columns[0]))]))[:count]
    return sorted(chosen, key=varied[0].__getitem__) if varied else chosen


def _lengths(column: Any) -> NDArray[Any]:
    """An image's bytes say nothing of its weight."""
    if not isinstance(column, list) and arrays.is_text(column.type):
        return np.asarray(pc.utf8_length(column).fill_null(0))
    return arrays.lengths_of(column) if not isinstance(column, list) and arrays.is_list(column.type) else np.zeros(1)


def _contents(column: Any) -> Iterator[NDArray[Any]]:
    """Give each row's sum, and how many of its values are above 0."""
    if isinstance(column, list) or not arrays.is_numeric(arrays.nesting(column.type)[1]):
        return
    owners = np.arange(len(column))
    values = column
    while arrays.is_list(values.type):
        owners = np.repeat(owners, arrays.lengths_of(values))
        values = values.flatten()
    numbers = np.nan_to_num(values.to_numpy(zero_copy_only=False).astype(float), nan=-1e30)
    yield np.bincount(owners, numbers, len(column))
    yield np.bincount(owners, numbers > 0, len(column))
