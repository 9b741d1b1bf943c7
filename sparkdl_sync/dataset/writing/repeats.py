"""Keeps the copies of a row in one split, and spreads them over its files.

Copies are rows with the same features, whatever their labels and weights. Only in a table of a few patterns, which new
data will have again, do they lie in both splits.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.columns import arrays
from sparkdl_sync.dataset.writing.staged_rows import HELD_OUT_OF, INPUTS, IS_VAL, ORDER, hashes_in, with_columns
from sparkdl_sync.schedule.draws import splitmix
from sparkdl_sync.sources.partitions import Batches, Partitions

FEW_PATTERNS = 100
FEW_IMAGES = 9
_ROWS_OF_A_PATTERN = 4
# Fewer identical rows than this may lie side by side.
_MANY_COPIES = 5
_ROWS_IN_A_TASK = 2_000_000
_COPIES = "copies"


class Copies(NamedTuple):
    """How a table's rows repeat."""

    rows: int
    distinct: int  # by their features
    varied: int = 0  # of those, the ones whose copies differ in label, weight or split
    most: int = 0  # copies of any
    dominant: Sequence[int] = ()  # the hashes of those that have more copies than rows are to be held out
    dominant_rows: int = 0

    @property
    def is_dominated(self) -> bool:
        """Whether those few are most of the table, which a validation without them would not resemble."""
        return 2 * self.dominant_rows > self.rows

    def are_patterns(self, few: int, categories: float = 0, *, is_only_feature: bool = False) -> bool:
        """Tell whether new rows will have the same features again. `categories` is the most values that any has."""
        # Each product has many sales, which differ. Its rows are observations, and to hold them all out would lose it.
        are_observations = 3 * categories >= self.distinct and (is_only_feature or 2 * self.varied >= self.distinct)
        return self.rows >= _ROWS_OF_A_PATTERN * self.distinct and (self.distinct <= few or are_observations)

    @property
    def need_placing(self) -> bool:
        return self.varied > 0 or self.most >= _MANY_COPIES


def count_copies(rows: Partitions, total: int) -> Copies:
    """Count in one pass, in which only hashes move."""
    hashes = rows.select([INPUTS, ORDER, IS_VAL])
    counted = hashes.map(_counted, hashes.schema.append(pa.field(_COPIES, pa.int64())))
    parts = counted.grouped([INPUTS], ceil_div(total, _ROWS_IN_A_TASK)).results(functools.partial(_copies, total))
    return Copies(
        total,
        distinct=sum(part.distinct for part in parts),
        varied=sum(part.varied for part in parts),
        most=max(part.most for part in parts),
        dominant=[key for part in parts for key in part.dominant],
        dominant_rows=sum(part.dominant_rows for part in parts),
    )


def _counted(batches: Batches) -> Batches:
    for batch in batches:
        names = batch.schema.names
        counts = pa.table(batch).group_by(names).aggregate([([], "count_all")])
        yield from counts.select([*names, "count_all"]).rename_columns([*names, _COPIES]).to_batches()


def _copies(total: int, batches: Batches) -> Copies:
    if not (counted := list(batches)):
        return Copies(total, 0)
    kinds = pa.Table.from_batches(counted).group_by([INPUTS, ORDER, IS_VAL]).aggregate([(_COPIES, "sum")])
    distinct = kinds.group_by(INPUTS).aggregate([(f"{_COPIES}_sum", "sum"), (ORDER, "count")])
    copies = distinct[f"{_COPIES}_sum_sum"].to_numpy()
    is_varied = distinct[f"{ORDER}_count"].to_numpy() > 1
    is_dominant = copies > max(HELD_OUT_OF, total / HELD_OUT_OF)
    dominant = distinct[INPUTS].to_numpy()[is_dominant].tolist()
    return Copies(
        total, len(distinct), int(is_varied.sum()), int(copies.max()), dominant, int(copies[is_dominant].sum())
    )


class Placing(NamedTuple):
    """Gives each copy an order of its own, so that they fill no batch, and decides its split."""

    copies: Copies
    is_split: bool  # whether each row has its split already, from the user or from its id
    are_patterns: bool = False
    moves_rows: bool = True  # False if that is the user's

    def placed(self, rows: Partitions) -> Partitions:
        # The first copy decides for all. Among those that have a split, one that trains comes first.
        then_by = [IS_VAL, ORDER] if self.is_split else [ORDER]
        return rows.grouped([INPUTS], ceil_div(self.copies.rows, _ROWS_IN_A_TASK), then_by).map(self._map, rows.schema)

    def _map(self, batches: Batches) -> Batches:
        # A row's copies may go on in the next batch.
        last, passed, was_val = None, 0, False
        for batch in batches:
            inputs = hashes_in(batch, INPUTS)
            starts = np.flatnonzero([True, *(inputs[1:] != inputs[:-1])])
            lengths = np.diff([*starts, len(batch)])
            copy = arrays.positions_of(lengths)
            is_first_val = np.repeat(arrays.flags(batch[IS_VAL])[starts], lengths)
            if inputs[0] == last:
                copy[: lengths[0]] += passed
                is_first_val[: lengths[0]] = was_val
            last, passed, was_val = inputs[-1], copy[-1] + 1, is_first_val[-1]
            yield with_columns(batch, self._columns(batch, copy, is_first_val))

    def _columns(self, rows: pa.RecordBatch, copy: np.ndarray, is_first_val: np.ndarray) -> dict[str, np.ndarray]:
        orders = hashes_in(rows, ORDER)
        orders = np.where(copy > 0, splitmix(orders, copy), orders).view(np.int64)
        if not self.moves_rows:
            return {ORDER: orders}
        is_dominant = np.isin(rows[INPUTS], self.copies.dominant)
        is_pattern = self.are_patterns | (is_dominant & self.copies.is_dominated)
        # The hash says which copy in ten validates, so that a tenth of all the rows do. Each then stands alone.
        is_tenth = (copy + (hashes_in(rows, INPUTS) % np.uint64(HELD_OUT_OF)).astype(np.int64)) % HELD_OUT_OF == 0
        of_pattern = arrays.flags(rows[IS_VAL]) if self.is_split else is_tenth
        return {
            ORDER: orders,
            INPUTS: np.where(is_pattern, orders, rows[INPUTS]),
            IS_VAL: np.where(is_pattern, of_pattern, is_first_val & ~is_dominant),
        }
