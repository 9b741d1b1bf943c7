"""A table's rows on their way to a dataset: read by a schema, hashed, and each with its split.

A row's split and place follow from its hash, and so depend neither on the table's partitions nor on its spelling.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays, hashing
from sparkdl_sync.columns.arrays import Problems
from sparkdl_sync.columns.column import Cells
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.console import count, say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.schedule.draws import splitmix, stream_seed
from sparkdl_sync.sources import other_columns
from sparkdl_sync.sources.partitions import Batches, Partitions
from sparkdl_sync.sources.table import Binding, Table

# These come after the values of the schema's columns.
ORDER = "order"
INPUTS = "inputs"  # the hash of the features alone, which a row's copies share
IS_VAL = "is_val"
_PROBLEM = "problem"
_UNLABELLED = ""
HELD_OUT_OF = 10
# More would cost each evaluation time and memory, and make no metric surer.
MOST_HELD_OUT = 1_000_000
SPLITS = ("train", "val")
_PROBLEMS_KEPT = 100


@dataclass
class Census:
    """What identifies some rows, by split; and why any cannot be used."""

    rows: Counter[str] = field(default_factory=Counter)
    hashes: Counter[str] = field(default_factory=Counter)  # their sum
    bytes: Counter[str] = field(default_factory=Counter)
    problems: Counter[str] = field(default_factory=Counter)  # the first few, each with its number of rows
    unusable: int = 0

    def add(self, other: Census) -> None:
        self.rows += other.rows
        self.hashes += other.hashes
        self.bytes += other.bytes
        self.problems = Counter(dict(sorted((self.problems + other.problems).items())[:_PROBLEMS_KEPT]))
        self.unusable += other.unusable


def staged(
    table: Table, schema: Schema, seed: int, split: str | None, others: Sequence[str] = (), *, needs_labels: bool
) -> Partitions:
    """Read a table, and the keys of the columns `others`.

    Without `split`, a tenth of its rows are held out. Without `needs_labels`, a row may lack one.
    """
    lacks_weights = schema.weight is not None and not table.has(schema.weight.source)
    if schema.weight and lacks_weights:
        say(f"The rows to validate on have no column {schema.weight.source}, so they all weigh the same.")
    binding = table.bound(schema.changed(weight=None) if lacks_weights else schema)
    selected = table.partitions.select(list(dict.fromkeys([*binding.selected, *others])))
    stage = functools.partial(_stage, schema, binding, seed, split, others, needs_labels)
    empty = pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in selected.schema.types], selected.schema.names)
    return selected.map(lambda batches: map(stage, batches), stage(empty).schema)


def _stage(
    schema: Schema,
    binding: Binding,
    seed: int,
    split: str | None,
    others: Sequence[str],
    needs_labels: bool,
    batch: pa.RecordBatch,
) -> pa.RecordBatch:
    cells: Cells = binding(batch)
    if schema.weight and schema.weight.source not in cells:
        cells = {**cells, schema.weight.source: pa.array(np.ones(len(batch)))}
    values = []
    problems: Problems = {}
    for column in schema.columns:
        own, of_column = column.staged(cells)
        values.append(own)
        problems = of_column | problems
        if column is schema.label and not needs_labels:
            problems |= {
                row: _UNLABELLED for row, why in of_column.items() if why.startswith(f"{column.source} is null")
            }
    hashes = [column.hashes(own) for column, own in zip(schema.columns, values, strict=True)]
    stream = np.uint64(stream_seed(seed, "rows"))
    order = splitmix(hashing.combined(hashes) ^ stream, 0)
    keys = {ORDER: order, INPUTS: splitmix(hashing.combined(hashes[: len(schema.features)]) ^ stream, 0)}
    keys |= {other_key(number): other_columns.keys_of(batch[name]) for number, name in enumerate(others)}
    is_val = np.full(len(batch), split == "val") if split else splitmix(order, 0) % np.uint64(HELD_OUT_OF) == 0
    reasons = (
        pa.array(map(problems.get, range(len(batch))), pa.string()) if problems else pa.nulls(len(batch), "string")
    )
    names = [*(f"c{number}" for number in range(len(values))), *keys, IS_VAL, _PROBLEM]
    signed = [pa.array(each.view(np.int64)) for each in keys.values()]  # Spark has no unsigned numbers.
    return pa.RecordBatch.from_arrays([*values, *signed, pa.array(is_val), reasons], names)


def other_key(number: int) -> str:
    return f"other{number}"


def hashes_in(rows: pa.RecordBatch, name: str = ORDER) -> hashing.Hashes:
    return np.asarray(rows[name]).view(np.uint64)


def with_columns(rows: pa.RecordBatch, changed: dict[str, np.ndarray]) -> pa.RecordBatch:
    """Replace some columns, by name."""
    columns = [pa.array(changed[name]) if name in changed else rows[name] for name in rows.schema.names]
    return pa.RecordBatch.from_arrays(columns, rows.schema.names)


def row_bytes(schema: Schema, rows: pa.RecordBatch) -> NDArray[np.int64]:
    sizes = [column.row_bytes(values) for column, values in zip(schema.columns, rows.columns, strict=False)]
    return np.asarray(np.sum(sizes, 0))


def usable(rows: Partitions) -> Partitions:
    """Leave out the rows that have no label."""
    return rows.map(lambda batches: (batch.filter(batch[_PROBLEM].is_null()) for batch in batches), rows.schema)


def with_fewer_held_out(rows: Partitions, share: float) -> Partitions:
    """Let only a share of the held-out rows validate, and the others train. Copies stay together."""

    def narrowed(batch: pa.RecordBatch) -> pa.RecordBatch:
        is_val = arrays.flags(batch[IS_VAL]) & (splitmix(hashes_in(batch, INPUTS), 2) / 2.0**64 < share)
        return with_columns(batch, {IS_VAL: is_val})

    return rows.map(lambda batches: map(narrowed, batches), rows.schema)


def census(schema: Schema, rows: Partitions) -> Census:
    """Count the rows in one pass."""

    def of_partition(batches: Batches) -> Census:
        return _total(_census_of(schema, batch) for batch in batches)

    return _total(rows.results(of_partition))


def require_usable(schema: Schema, counted: Census) -> None:
    """Refuse rows that cannot be read, and say how many have no label."""
    unlabelled = counted.problems[_UNLABELLED]
    if problem := min(filter(None, counted.problems), default=None):
        rows = counted.problems[problem]
        others = counted.unusable - unlabelled - rows
        raise UsageError(
            f"The column {problem.rstrip(',')}{',' if ', which ' in problem else ''} "
            f"in {rows:,} of {counted.rows.total() + counted.unusable:,} rows"
            + (f", and {count(others, 'other row')} cannot be used either" if others else "")
            + ". Drop or mend those rows."
        )
    if unlabelled and schema.label:
        say(f"Left out {count(unlabelled, 'row')} with no {schema.label.source}.")


def _census_of(schema: Schema, batch: pa.RecordBatch) -> Census:
    problems = Counter(batch[_PROBLEM].drop_null().to_pylist())
    counted = Census(problems=problems, unusable=problems.total())
    is_usable = arrays.flags(batch[_PROBLEM].is_null())
    is_val = arrays.flags(batch[IS_VAL])
    sizes = row_bytes(schema, batch)
    for split, chosen in zip(SPLITS, (is_usable & ~is_val, is_usable & is_val), strict=True):
        counted.rows[split] = int(chosen.sum())
        counted.hashes[split] = sum(hashes_in(batch)[chosen].tolist())
        counted.bytes[split] = int(sizes[chosen].sum())
    return counted


def _total(parts: Iterable[Census]) -> Census:
    total = Census()
    for part in parts:
        total.add(part)
    return total
