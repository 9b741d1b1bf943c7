"""Finds how a table differs from its dataset, and writes the difference.

Both are read and hashed by the dataset's rules, and rows with the same features are brought together. A Parquet file
that loses a row is written again without it.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.column import Inheritance
from sparkdl_sync.columns.hashing import Hashes
from sparkdl_sync.columns.nominal import NominalColumn
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.columns.traits import Trait
from sparkdl_sync.console import count, say
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.dataset.writing import chosen_split, new_versions, staged_rows, statistics, tables
from sparkdl_sync.dataset.writing.staged_rows import HELD_OUT_OF, INPUTS, IS_VAL, ORDER, hashes_in, with_columns
from sparkdl_sync.dataset.writing.table_split import TableSplit
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import encoding_files
from sparkdl_sync.schedule import shards
from sparkdl_sync.schedule.draws import splitmix
from sparkdl_sync.sources.partitions import Batches, InMemory, Partitions, Piece
from sparkdl_sync.sources.survey import checked_against, survey
from sparkdl_sync.sources.table import Table
from sparkdl_sync.storage import Location

# Reads pieces that have a schema and a size in bytes, here or on Spark.
Read = Callable[[Sequence[Piece], pa.Schema, int], Partitions]
# The number of the file that holds a row, or _NEW; and whether the source lacks the row.
_HOME = "home"
_IS_GONE = "is_gone"
_NEW = -1


def change_of(
    dataset: Location, old: Manifest, both: tuple[Table, Table | None], staged: Location, read: Read, *, removes: bool
) -> new_versions.Change | None:
    """Write what is new in `staged`. Without `removes`, the rows that the source lacks stay."""
    files = [(name, file.name) for name, split in old.splits.items() for file in split.files]
    with contextlib.ExitStack() as stack:
        given = stack.enter_context(_source_rows(old, *both).cached())
        counted = staged_rows.census(old.schema, given)
        staged_rows.require_usable(old.schema, counted)
        stored = _stored_rows(dataset, old, given.schema, read)
        marked = staged_rows.usable(given).map(lambda batches: (_at(_NEW, each) for each in batches), stored.schema)
        size = counted.bytes.total() + sum(sum(split.group_bytes) for split in old.splits.values())
        compare = functools.partial(_compared, both[1] is not None)
        together = stored.union(marked).grouped([INPUTS], ceil_div(size, shards.FILE_BYTES))
        rows = stack.enter_context(together.map(compare, stored.schema).cached())
        tally = sum(rows.results(_tally), Counter[tuple[int, bool, bool]]())
        added = {is_val: tally[_NEW, False, is_val] for is_val in (False, True)}
        lacking = Counter({key: rows for key, rows in tally.items() if key[1]})
        _say_what_it_means(old, added, lacking.total(), counted.rows.total(), removes=removes)
        dirty = sorted({home for home, _, _ in lacking}) if removes else []
        if not dirty and not sum(added.values()):
            return None
        if removes:
            new_versions.require_most_kept(old, lacking.total(), sum(added.values()))
            rows = _where(rows, lambda batch: pc.invert(batch[_IS_GONE]))
        schema, encoding = _fitted(dataset, old, rows, old.splits["train"].rows + added[False])
        to_write = _where(rows, lambda batch: pc.is_in(batch[_HOME], pa.array([_NEW, *dirty])))
        prefix = new_versions.file_prefix(old)
        target = tables.Target(schema, old.fingerprint, staged, prefix, new_versions.MIXED_ROW_GROUPS)
        written = tables.write_splits(to_write, staged_rows.census(schema, to_write), target)
    own_files = {f"{encoding_files.FOLDER}/{name}": content for name, content in encoding.items()}
    removed = lacking.total() if removes else 0
    retired = [files[home] for home in dirty]
    return new_versions.Change(replace(old, schema=schema), written, retired, sum(added.values()), removed, own_files)


def _source_rows(old: Manifest, table: Table, val_table: Table | None) -> Partitions:
    """Read the source, and split it by the stored rule."""
    _require_same_kinds(old.schema, table, val_table)
    schema = checked_against(old.schema, table)
    if val_table:
        schema = checked_against(schema, val_table)
    is_apart = old.group and not any(column.sources == (old.group,) for column in schema.columns)
    others = [table.field(str(old.group)).name] if is_apart else []
    rows = tables.both_splits(table, val_table, schema, old.seed, others, needs_labels=False)
    split = TableSplit(schema, [str(old.group)] if is_apart else [], group=old.group)
    rows = split.by_group(rows, old.holdout.groups if old.holdout else None)
    return rows.select([name for name in rows.schema.names if name != staged_rows.other_key(0)])


def _require_same_kinds(schema: Schema, table: Table, val_table: Table | None) -> None:
    """Refuse values that the stored rules would round, or read as missing."""
    nominal = [each for each in schema.columns if isinstance(each, NominalColumn) and each.match in ("number", "truth")]
    whole = [schema.label] if isinstance(schema.label, NumberLabel) and schema.label.is_whole else []
    profiles = survey(table, val_table, [column.source for column in (*nominal, *whole)])
    others = [each.source for each in whole if profiles[each.source].has_fractions]
    for column in nominal:
        profile = profiles[column.source]
        if profile[Trait.GIVEN] and column.match_for(profile) not in ("number", "truth"):
            others.append(column.source)
    if others:
        raise UsageError(
            f"The column {others[0]} had only whole numbers or truths when the dataset was prepared, and now has other "
            "values. Mend them, or prepare the dataset anew with --overwrite."
        )


def _stored_rows(dataset: Location, old: Manifest, staged: pa.Schema, read: Read) -> Partitions:
    schema = old.schema

    def of_file(one_file: Manifest, split: str, home: int) -> Batches:
        reader = SplitReader(dataset, one_file, split, schema.arrow_schema().names)
        for run in np.split(np.arange(one_file.splits[split].rows), np.cumsum(one_file.splits[split].group_rows)[:-1]):
            cells = InMemory(pa.table(schema.cells_of(reader.rows_at(run.tolist()))))
            rows = staged_rows.staged(Table(cells), schema, old.seed, split, needs_labels=False)
            assert isinstance(rows, InMemory)
            yield from (_at(home, batch) for batch in InMemory(rows.table.cast(staged)).batches())

    pieces: list[Piece] = []
    for name, split in old.splits.items():
        for file in split.files:
            only = split.changed(files=(file,), rows=sum(group.rows for group in file.row_groups))
            pieces.append(functools.partial(of_file, replace(old, splits={name: only}), name, len(pieces)))
    marked = staged.append(pa.field(_HOME, pa.int64())).append(pa.field(_IS_GONE, pa.bool_()))
    return read(pieces, marked, sum(sum(split.group_bytes) for split in old.splits.values()))


def _at(home: int, rows: pa.RecordBatch) -> pa.RecordBatch:
    marks = [pa.array(np.full(len(rows), home)), pa.array(np.zeros(len(rows), bool))]
    return pa.RecordBatch.from_arrays([*rows.columns, *marks], [*rows.schema.names, _HOME, _IS_GONE])


def _compared(is_split: bool, batches: Batches) -> Batches:
    """Give the stored rows, marking those that the source lacks, and the source's new rows, each with its split."""
    if not (listed := list(batches)):
        return
    table = pa.Table.from_batches(listed).sort_by([(name, "ascending") for name in (INPUTS, ORDER, IS_VAL, _HOME)])
    (rows,) = table.combine_chunks().to_batches()
    is_stored = np.asarray(rows[_HOME]) != _NEW
    is_val = arrays.flags(rows[IS_VAL])
    orders = hashes_in(rows)
    # A row that the source has moved to the other side is still the same row, and stays where it is.
    is_single = np.ones(len(rows), bool)
    for keys in (orders + is_val, orders):
        is_single[is_single] = _unpaired(keys[is_single], is_stored[is_single])
    is_new = is_single & ~is_stored
    copy = _copy_numbers(orders)
    orders = np.where(copy > 0, splitmix(orders, copy), orders)
    if not is_split:
        is_val = np.where(is_new, _with_their_copies(hashes_in(rows, INPUTS), is_stored, is_val, orders), is_val)
    changed = {ORDER: orders.view(np.int64), IS_VAL: is_val, _IS_GONE: is_single & is_stored}
    yield with_columns(rows, changed).filter(pa.array(is_stored | is_new))


def _unpaired(keys: Hashes, is_stored: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Pair the stored rows of each key with the source's, one for one, and tell which rows are left over."""
    numbered = np.empty_like(keys)
    for side in (is_stored, ~is_stored):
        numbered[side] = splitmix(keys[side], _copy_numbers(keys[side]))
    _, key_of, counts = np.unique(numbered, return_inverse=True, return_counts=True)
    return np.asarray(counts[key_of] == 1)


def _copy_numbers(keys: Hashes) -> NDArray[np.int64]:
    """Count, for each row, the earlier ones with its key."""
    numbers = np.empty(len(keys), np.int64)
    numbers[np.argsort(keys, kind="stable")] = arrays.positions_of(np.unique(keys, return_counts=True)[1])
    return numbers


def _with_their_copies(
    inputs: Hashes, is_stored: NDArray[np.bool_], is_val: NDArray[np.bool_], orders: Hashes
) -> NDArray[np.bool_]:
    """Give each row the split of the stored rows with its features, or else of the first new one."""
    _, first, kind_of = np.unique(inputs, return_index=True, return_inverse=True)
    validates, trains = (np.bincount(kind_of, is_stored & side)[kind_of] > 0 for side in (is_val, ~is_val))
    # Features that lie on both sides are a pattern, whose rows are drawn one by one.
    is_drawn = splitmix(orders, 0) % np.uint64(HELD_OUT_OF) == 0
    return np.where(validates & trains, is_drawn, np.where(validates | trains, validates, is_val[first][kind_of]))


def _tally(batches: Batches) -> Counter[tuple[int, bool, bool]]:
    """Count the rows by their file, whether they have gone, and whether they validate."""
    tally: Counter[tuple[int, bool, bool]] = Counter()
    for batch in batches:
        for row in pa.table(batch).group_by([_HOME, _IS_GONE, IS_VAL]).aggregate([([], "count_all")]).to_pylist():
            tally[row[_HOME], row[_IS_GONE], row[IS_VAL]] += row["count_all"]
    return tally


def _where(rows: Partitions, test: Callable[[pa.RecordBatch], pa.Array]) -> Partitions:
    return rows.map(lambda batches: (batch.filter(test(batch)) for batch in batches), rows.schema)


def _say_what_it_means(old: Manifest, added: dict[bool, int], lacking: int, given: int, *, removes: bool) -> None:
    known = given - sum(added.values())
    if not removes and lacking and known and sum(added.values()):
        say(
            f"{count(known, 'row')} of the DataFrame equal stored ones, and are not added again. "
            f"It lacks {count(lacking, 'stored row')}, which stay. Only a path as the source removes rows."
        )
    if old.holdout and old.holdout.by == "time" and added[True]:
        say(
            f"{count(added[True], 'new row')} validate, being from {chosen_split.time_in_words(old.holdout)} or later. "
            "An update never moves that cut. To train on them, give the table itself to training, with its split."
        )


def _fitted(dataset: Location, old: Manifest, rows: Partitions, train_rows: int) -> tuple[Schema, dict[str, bytes]]:
    """Fit the statistics anew. Classes and categories keep their numbers, and new ones come after."""
    root = old.encoding_root(dataset)
    old_files = encoding_files.read(root, [entry.name for entry in (root / encoding_files.FOLDER).list()])
    schema, files = statistics.fitted(old.schema, rows, train_rows)
    inheritance = Inheritance(old_files, files)
    pairs = [new.keeping_indices(was, inheritance) for new, was in zip(schema.columns, old.schema.columns, strict=True)]
    grown = {name: content for _, own in pairs for name, content in own.items()}
    return schema.with_columns([column for column, _ in pairs]), old_files | grown
