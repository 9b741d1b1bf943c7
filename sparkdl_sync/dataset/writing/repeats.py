"""Spreads the copies of a table's much repeated rows over its splits and its files.

A row's split and place follow from its hash, which keeps duplicates together and so out of each other's validation.
But a row that is a large part of the table would then be wholly held out, or never, and would fill whole batches.
"""

from __future__ import annotations

import functools

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.columns import arrays
from sparkdl_sync.console import count, say
from sparkdl_sync.dataset.writing.staged_rows import HELD_OUT_OF, IS_VAL, ORDER, orders_of, with_columns
from sparkdl_sync.schedule.draws import splitmix
from sparkdl_sync.sources.partitions import Batches, Partitions

_FEW_DISTINCT = 100
_ROWS_IN_A_TASK = 2_000_000
_COPIES = "order_count"
_COUNTED = pa.schema({ORDER: pa.int64(), IS_VAL: pa.bool_(), _COPIES: pa.int64()})


def least_spread_copies(rows: int, distinct: int) -> int:
    """Give the number of copies from which a row counts as much repeated.

    That is a thousandth of the table, but from 5 to 100. In a table of a few patterns, any repeated row counts.
    """
    if distinct <= _FEW_DISTINCT and rows >= 4 * distinct:
        return 2
    return min(max(rows // 1000, 5), 100)


def spread(rows: Partitions, total: int, *, hold_out: bool) -> Partitions | None:
    """Give each copy an order of its own, and a split if `hold_out`. The result is None if no row needs that."""
    tasks = ceil_div(total, _ROWS_IN_A_TASK)
    counted = rows.select([ORDER, IS_VAL]).map(
        lambda batches: (b for each in batches for b in _counted(each)), _COUNTED
    )
    results = counted.grouped([ORDER], tasks).results(_variety)
    distinct = sum(distinct for distinct, _ in results)
    most = max(most for _, most in results)
    least = least_spread_copies(total, distinct)
    if most < least:
        return None
    if hold_out:
        say(
            f"Rows are much repeated ({count(distinct, 'distinct row')} in {total:,}, one of them {most:,} times), "
            "so a tenth of their copies validate and the rest train. To validate on unseen rows, give val_data."
        )
    return rows.grouped([ORDER], tasks, [IS_VAL]).map(functools.partial(_spread, least, hold_out), rows.schema)


def _counted(batch: pa.RecordBatch) -> list[pa.RecordBatch]:
    counts = pa.table(batch).group_by([ORDER, IS_VAL]).aggregate([(ORDER, "count")])
    return list(counts.select(_COUNTED.names).cast(_COUNTED).to_batches())


def _variety(batches: Batches) -> tuple[int, int]:
    """Give the number of distinct rows, and the most copies of any."""
    counts = pa.Table.from_batches(list(batches), _COUNTED).group_by([ORDER, IS_VAL]).aggregate([(_COPIES, "sum")])
    return len(counts), int(counts[f"{_COPIES}_sum"].to_numpy().max(initial=0))


def _spread(least: int, hold_out: bool, batches: Batches) -> Batches:
    """Go through sorted rows. The last row of a batch may have more copies in the next, so a few are held back."""
    held: list[pa.RecordBatch] = []
    passed = 0  # copies of the first held row that have gone out already
    for batch in batches:
        (rows,) = pa.Table.from_batches([*held, batch], batch.schema).combine_chunks().to_batches()
        copy, copies = _copy_numbers(rows, passed)
        ready = len(rows) - min(int(copies[-1]), least)
        yield _placed(rows, copy, copies >= least, hold_out).slice(0, ready)
        held = [rows.slice(ready)]
        passed = int(copy[ready])
    for rows in held:
        copy, copies = _copy_numbers(rows, passed)
        yield _placed(rows, copy, copies >= least, hold_out)


def _copy_numbers(rows: pa.RecordBatch, passed: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Give which copy each row is, from 0, and how many there are of it so far."""
    orders = orders_of(rows)
    is_val = arrays.flags(rows[IS_VAL])
    starts = np.flatnonzero([True, *((orders[1:] != orders[:-1]) | (is_val[1:] != is_val[:-1]))])
    lengths = np.diff([*starts, len(rows)])
    earlier = np.where(np.arange(len(rows)) < lengths[0], passed, 0)
    return arrays.positions_of(lengths) + earlier, np.repeat(lengths, lengths) + earlier


def _placed(
    rows: pa.RecordBatch, copy: NDArray[np.int64], is_spread: NDArray[np.bool_], hold_out: bool
) -> pa.RecordBatch:
    orders = orders_of(rows)
    # The hash says which copy in ten validates, so that a tenth of all the rows do. One of two copies always trains.
    is_tenth = (copy + (orders % np.uint64(HELD_OUT_OF)).astype(np.int64)) % HELD_OUT_OF == 0
    changed = {
        ORDER: np.where(is_spread, splitmix(orders, copy), orders).view(np.int64),
        IS_VAL: np.where(is_spread & hold_out, is_tenth, arrays.flags(rows[IS_VAL])),
    }
    return with_columns(rows, changed)
