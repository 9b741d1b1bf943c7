"""Completes a schema with vocabularies and statistics, in ways that do not depend on the table's partitions."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.nominal import NominalColumn
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.dataset.writing.staged_rows import IS_VAL, hashes_in
from sparkdl_sync.schedule.draws import splitmix
from sparkdl_sync.sources.partitions import Batches, Partitions

# Statistics come from about so many training rows, which their hashes choose where they lie.
_MOST_SAMPLED_ROWS = 100_000
_MOST_SAMPLED_VALUES = 5_000_000
_LEAST_SAMPLED_ROWS = 1000
_NAMES_IN_A_TASK = 5_000_000
_COUNTED = pa.schema({"column": pa.int64(), "key": pa.string(), "name": pa.string(), "rows": pa.int64()})


class _Seen(NamedTuple):
    """What some rows show of one column."""

    sample: list[pa.Array]
    extremes: dict[str, float]


def fitted(schema: Schema, rows: Partitions, train_rows: int) -> tuple[Schema, dict[str, bytes]]:
    """Give the whole schema, and the files of its vocabularies."""
    width = sum(column.width for column in schema.columns)
    wanted = max(_LEAST_SAMPLED_ROWS, min(_MOST_SAMPLED_ROWS, _MOST_SAMPLED_VALUES // width))
    observe = functools.partial(_observed, schema, wanted / train_rows)
    schema = rows.reduced(observe, functools.partial(_with_statistics, schema))
    columns = schema.columns
    files: dict[str, bytes] = {}
    for number, names in _vocabularies(schema, rows, train_rows).items():
        column = columns[number]
        assert isinstance(column, NominalColumn)
        columns[number], own = column.with_vocabulary(names)
        files |= own
    return schema.with_columns(columns), files


def _observed(schema: Schema, share: float, batches: Batches) -> list[_Seen]:
    def of_batch(batch: pa.RecordBatch) -> Iterator[_Seen]:
        is_chosen = (splitmix(hashes_in(batch), 1) / 2.0**64 < share) & ~arrays.flags(batch[IS_VAL])
        for column, values in zip(schema.columns, batch.columns, strict=False):
            sampled = column.sampled(values)
            yield _Seen([] if sampled is None else [sampled.filter(pa.array(is_chosen))], column.extremes(values))

    return _merged(schema, map(of_batch, batches))


def _merged(schema: Schema, parts: Iterable[Iterable[_Seen]]) -> list[_Seen]:
    total = [_Seen([], {}) for _ in schema.columns]
    for part in parts:
        for (sample, extremes), seen in zip(total, part, strict=True):
            sample += filter(len, seen.sample)
            extremes |= {name: max(value, extremes.get(name, value)) for name, value in seen.extremes.items()}
    return total


def _with_statistics(schema: Schema, partitions: Iterator[list[_Seen]]) -> Schema:
    pairs = zip(schema.columns, _merged(schema, partitions), strict=True)
    return schema.with_columns(
        [column.fitted(pa.concat_arrays(sample) if sample else None, extremes) for column, (sample, extremes) in pairs]
    )


def _vocabularies(schema: Schema, rows: Partitions, train_rows: int) -> dict[int, list[str]]:
    """Give the names that each column has often enough, by its number. Only those come to the driver."""
    nominal = {number: column for number, column in enumerate(schema.columns) if isinstance(column, NominalColumn)}
    if not nominal:
        return {}

    def counted(batches: Batches) -> Batches:
        for batch in batches:
            is_train = pc.invert(batch[IS_VAL])
            for number, column in nominal.items():
                # A class that only validates is a class too.
                values = batch.column(number) if column is schema.label else batch.column(number).filter(is_train)
                elements = values.flatten() if arrays.is_list(values.type) else values
                names, counts = elements.drop_null().value_counts().flatten()
                numbers = pa.array(np.full(len(names), number))
                yield pa.RecordBatch.from_arrays(
                    [numbers, column.keys(names), names.cast(pa.string()), counts], schema=_COUNTED
                )

    tasks = ceil_div(train_rows * len(nominal), _NAMES_IN_A_TASK)
    least = {number: column.min_count for number, column in nominal.items()}
    found: dict[int, list[str]] = {number: [] for number in nominal}
    for kept in rows.map(counted, _COUNTED).grouped(["column", "key"], tasks).results(functools.partial(_kept, least)):
        for number, names in kept.items():
            found[number] += names
    return found


def _kept(least: dict[int, int], batches: Batches) -> dict[int, list[str]]:
    """Give the commonest spelling of each name that has enough rows in all its spellings."""
    counts = pa.Table.from_batches(list(batches), _COUNTED)
    spellings = counts.group_by(["column", "key", "name"]).aggregate([("rows", "sum")])
    ranked = spellings.sort_by([("rows_sum", "descending"), ("name", "ascending")])
    names = ranked.group_by(["column", "key"], use_threads=False).aggregate([("rows_sum", "sum"), ("name", "first")])
    return {
        number: names.filter((pc.field("column") == number) & (pc.field("rows_sum_sum") >= rows))[
            "name_first"
        ].to_pylist()
        for number, rows in least.items()
    }
