"""Holds out a tenth of a table, so that neither a row's copies nor an id's rows lie on both sides."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.classes import ClassColumn
from sparkdl_sync.columns.hashing import Hashes
from sparkdl_sync.columns.nominal import NominalColumn
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.console import count, say
from sparkdl_sync.dataset.holdout import Groups
from sparkdl_sync.dataset.writing import groups, repeats, staged_rows
from sparkdl_sync.dataset.writing.groups import Sample
from sparkdl_sync.dataset.writing.staged_rows import HELD_OUT_OF, INPUTS, IS_VAL, hashes_in
from sparkdl_sync.sources.other_columns import NO_KEY, possible_ids
from sparkdl_sync.sources.partitions import Batches, Partitions
from sparkdl_sync.sources.table import Table

_Keys = Callable[[pa.RecordBatch], Hashes]


class TableSplit(NamedTuple):
    """What a table's rows show of how to split them. Its rows were staged with the columns `others`."""

    schema: Schema
    others: Sequence[str]
    categories: float = 0  # the most values that any category among the features has
    group: str | None = None  # the column whose rows stay together
    sample: Sample | None = None  # of that column

    @classmethod
    def of(cls, schema: Schema, others: Sequence[str], rows: Partitions) -> TableSplit:
        """Look at every row once. No more than a sample of one column's values comes to the driver."""
        sampled = functools.partial(_sampled, schema, _keys_by_column(schema, others))
        return staged_rows.usable(rows).reduced(sampled, functools.partial(_decided, schema, others))

    def groups(self, seed: int) -> Groups | None:
        """Decide which of the id's values are held out, if there is an id."""
        if self.sample is None:
            return None
        fraction = min(1 / HELD_OUT_OF, staged_rows.MOST_HELD_OUT / (self.sample.tied_rows + self.sample.distinct))
        return groups.rule_for(self.sample, fraction, seed, by_class=_may_have_classes(self.schema))

    def by_group(self, rows: Partitions, is_held_out: Groups | None) -> Partitions:
        """Give each row the split of its group. One that is in none keeps its own."""
        if self.group is None or is_held_out is None:
            return rows
        keys_of = _keys_by_column(self.schema, self.others)[self.group]

        def split(batch: pa.RecordBatch) -> pa.RecordBatch:
            keys = keys_of(batch)
            is_val = np.where(keys == NO_KEY, arrays.flags(batch[IS_VAL]), is_held_out(keys))
            return staged_rows.with_columns(batch, {IS_VAL: is_val})

        return rows.map(lambda batches: map(split, batches), rows.schema)

    def placing(self, copies: repeats.Copies) -> repeats.Placing:
        """Decide where a row's copies go, and say so."""
        few = repeats.FEW_IMAGES if self.schema.image else repeats.FEW_PATTERNS
        are_patterns = copies.are_patterns(few, self.categories, is_only_feature=len(self.schema.features) == 1)
        repeated = f"Rows are repeated ({count(copies.distinct, 'distinct row')} in {copies.rows:,}, by their features)"
        if self.group:
            say(groups.announcement(self.group, "split or val_data"))
        elif are_patterns:
            say(f"{repeated}, so a tenth of their copies validate. To validate on unseen rows, give val_data.")
        elif copies.is_dominated:
            say(f"{repeated}. A few are most of the table, so only their copies both train and validate.")
        elif copies.distinct < 0.99 * copies.rows:
            say(f"{repeated}, and a row's copies stay in one split. To split otherwise, give val_data.")
        return repeats.Placing(copies, is_split=self.group is not None, are_patterns=are_patterns)


def other_ids(table: Table, schema: Schema) -> Sequence[str]:
    """Choose the columns to stage as keys: those that are no feature, or are packed with others."""
    alone = [column.source for column in schema.columns if len(column.sources) == 1]
    return possible_ids(table.partitions.schema, alone) if schema.label else ()


def _may_have_classes(schema: Schema) -> bool:
    """A user's model may take whole numbers for classes."""
    label = schema.label
    return isinstance(label, ClassColumn) or (isinstance(label, NumberLabel) and label.is_whole and not label.is_scaled)


def _keys_by_column(schema: Schema, others: Sequence[str]) -> dict[str, _Keys]:
    def of_column(number: int, batch: pa.RecordBatch) -> Hashes:
        values = batch.column(number)
        is_missing = arrays.flags(values.is_null(nan_is_null=True))
        return np.where(is_missing, NO_KEY, schema.columns[number].hashes(values))

    keys: dict[str, _Keys] = {
        name: functools.partial(hashes_in, name=staged_rows.other_key(number)) for number, name in enumerate(others)
    }
    for number, column in enumerate(schema.columns):
        if column is not schema.weight and len(column.sources) == 1:
            keys[column.source] = functools.partial(of_column, number)
    return keys


def _sampled(schema: Schema, keys: dict[str, _Keys], batches: Batches) -> dict[str, Sample]:
    samples: dict[str, Sample] = {}
    for batch in batches:
        inputs = hashes_in(batch, INPUTS)
        labels = keys[schema.label.source](batch) if schema.label else inputs
        samples = {name: Sample.of(of(batch), labels, inputs, samples.get(name)) for name, of in keys.items()}
    return samples


def _decided(schema: Schema, others: Sequence[str], partitions: Iterator[dict[str, Sample]]) -> TableSplit:
    samples: dict[str, Sample] = {}
    for part in filter(None, partitions):
        samples = {name: Sample.merged([sample, part[name]]) for name, sample in samples.items()} or part
    if not samples:
        return TableSplit(schema, others)
    sizes = [samples[each.source].distinct for each in schema.features if isinstance(each, NominalColumn)]
    group = None
    if schema.label:
        labels = samples.pop(schema.label.source)
        group = groups.find_id(samples, schema.sources, labels.distinct if _may_have_classes(schema) else 1)
    return TableSplit(schema, others, max(sizes, default=0), group, samples[group] if group else None)
