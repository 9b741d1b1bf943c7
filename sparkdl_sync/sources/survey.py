"""Profiles a table's columns, over all of their rows and in one pass."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.classes import ClassColumn
from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.number_text import Mark
from sparkdl_sync.columns.profile import Profile, Sketch, profile_of
from sparkdl_sync.columns.schema import Schema, names_of_label
from sparkdl_sync.columns.traits import Trait
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.partitions import Batches, InMemory
from sparkdl_sync.sources.table import Table

_Sketched = list[tuple[Profile, Sketch]]


def survey(
    table: Table, val_table: Table | None, names: Sequence[str], labelled_by: str | None = None
) -> dict[str, Profile]:
    """Profile some columns. With `labelled_by`, which is one of them, rows that have no label do not count.

    The rows that validate count too, except in a column's variety: they may well be rows that train.
    """
    names = list(dict.fromkeys(names))
    if not names:
        return {}
    profiles = dict(zip(names, _profiles(table, names, labelled_by), strict=True))
    shared = [name for name in names if val_table and val_table.has(name)]
    if val_table and shared:
        for name, profile in zip(shared, _profiles(val_table, shared, labelled_by), strict=True):
            profiles[name] += profile
    points, commas = (sum(profile[trait] for profile in profiles.values()) for trait in (Trait.POINT, Trait.COMMA))
    has_commas = commas > points if commas or points else table.decimal_mark == ","
    mark: Mark = "," if has_commas else "."
    return {
        name: replace(profile, usual_mark=mark, is_mark_shown=bool(commas or points), is_declared=table.has_types)
        for name, profile in profiles.items()
    }


def checked_against(schema: Schema, table: Table) -> Schema:
    """Check a model's rules for numbers and dates against the texts of a table that it is to read."""
    of_numbers = [source for column in schema.columns if isinstance(column, NumberColumn) for source in column.sources]
    texts = [name for name in of_numbers if table.has(name) and arrays.is_text(table.field(name).type)]
    if isinstance(table.partitions, InMemory) and not table.partitions.table:
        return schema
    profiles = survey(table, None, texts)

    def checked(column: Column) -> Column:
        is_text = not profiles.keys().isdisjoint(column.sources)
        return column.spelt_as(profiles) if isinstance(column, NumberColumn) and is_text else column

    return schema.with_columns(list(map(checked, schema.columns)))


def _profiles(table: Table, names: list[str], labelled_by: str | None) -> list[Profile]:
    selected = table.partitions.select([table.field(name).name for name in names])
    label = names.index(labelled_by) if labelled_by in names else None
    profiles = selected.reduced(functools.partial(_of_partition, label), _of_table)
    if not profiles or not profiles[0].rows:
        raise UsageError(f"The table has no rows{f' with a value in {labelled_by}' if profiles else ''}.")
    return profiles


def _of_partition(label: int | None, batches: Batches) -> _Sketched:
    return _added(list(map(profile_of, _labelled(batch, label).columns)) for batch in batches)


def has_label(labels: pa.Array) -> NDArray[np.bool_]:
    """Tell of each cell whether it is a label, and neither null nor a word for that."""
    names = ClassColumn(**names_of_label("")).names(labels) if arrays.is_scalar(labels.type) else labels
    return arrays.flags(names.is_valid())


def _labelled(batch: pa.RecordBatch, label: int | None) -> pa.RecordBatch:
    if label is None or (is_labelled := has_label(batch.column(label))).all():
        return batch
    return batch.filter(pa.array(is_labelled))


def _of_table(partitions: Iterator[_Sketched]) -> list[Profile]:
    return [replace(profile, variety=sketch.summary()) for profile, sketch in _added(partitions)]


def _added(parts: Iterable[_Sketched]) -> _Sketched:
    total: _Sketched = []
    for part in filter(None, parts):
        pairs = zip(total, part, strict=False)
        total = [(profile + other, sketch + others) for (profile, sketch), (other, others) in pairs] or part
    return total
