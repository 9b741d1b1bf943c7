"""Writes a table as a dataset, whose rows and order depend neither on its partitions nor on its spelling."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.classes import ClassColumn
from sparkdl_sync.columns.encoder import Rows
from sparkdl_sync.columns.schema import LABEL, Schema
from sparkdl_sync.dataset.holdout import Groups, Holdout
from sparkdl_sync.dataset.manifest import DataFile, Manifest, Split, is_dataset
from sparkdl_sync.dataset.petastorm_metadata import common_metadata
from sparkdl_sync.dataset.writing import class_warnings, repeats, staged_rows, statistics
from sparkdl_sync.dataset.writing.files import write_file
from sparkdl_sync.dataset.writing.staged_rows import IS_VAL, ORDER, SPLITS, Census, hashes_in
from sparkdl_sync.dataset.writing.table_split import TableSplit, other_ids
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import encoding_files
from sparkdl_sync.schedule import shards
from sparkdl_sync.sources.partitions import Batches, Partitions
from sparkdl_sync.sources.remarks import count_remarks, say_remarks
from sparkdl_sync.sources.table import Table
from sparkdl_sync.storage import Location

_FILE = "file"
_MOST_DRAWS = 8
_MOST_VALIDATING = 0.25


class _WrittenFile(NamedTuple):
    split: str
    file: DataFile
    hashes: int  # the sum of its rows'
    class_rows: Counter[int]


class Target(NamedTuple):
    """Where and how rows are written."""

    schema: Schema
    fingerprint: str
    dataset: Location
    prefix: str = "part-"
    least_groups: int = 1  # in a split


def write_for_training(
    table: Table,
    val_table: Table | None,
    schema: Schema,
    given_files: Mapping[str, bytes],
    seed: int,
    folder: Location,
    *,
    needs_labels: bool,
    holdout: Holdout | None = None,
) -> Location:
    """Write a dataset in `folder`. Its name follows from its content, so that the same rows are written once.

    `given_files` are the encoding files that do not follow from the rows, such as tokenizers.
    `holdout` is the rule that gave `val_table`, if one did.
    """
    others = other_ids(table, schema) if val_table is None else ()
    with contextlib.ExitStack() as stack:
        rows = both_splits(table, val_table, schema, seed, others, needs_labels=needs_labels)
        rows = stack.enter_context(rows.cached())
        split = TableSplit.of(schema, others, rows) if val_table is None else None
        rows, counted, groups = _by_group(rows, schema, split, seed)
        staged_rows.require_usable(schema, counted)
        fingerprint = _fingerprint(schema, counted, given_files)
        dataset = folder / f"table-{fingerprint[:16]}"
        if is_dataset(dataset):
            return dataset
        rows, counted = _placed(staged_rows.usable(rows), schema, counted, split, stack)
        if not all(map(counted.rows.get, SPLITS)):
            raise UsageError(
                f"The data has {counted.rows.total()} rows, too few to train and validate on. Give more, or val_data."
            )
        schema, files = statistics.fitted(schema, rows, counted.rows["train"])
        if len(schema.classes) == 1 and type(schema.label) is ClassColumn:
            raise UsageError(
                f"The label {schema.label.source} is {schema.classes[0]} in every row, so there is nothing to learn. "
                "Is it the right column?"
            )
        class_warnings.warn_of_combinations(schema.classes)
        tokenized = tuple(feature for feature in schema.features if feature.file in given_files)
        say_remarks(count_remarks(table, Schema(layout="named", features=tokenized), given_files))
        encoding_files.write(dataset, files | dict(given_files))
        if holdout is None and (groups or val_table):
            holdout = Holdout(by="found id" if groups else "val_data", groups=groups)
        _write(rows, schema, counted, fingerprint, dataset, seed=seed, group=split and split.group, holdout=holdout)
    return dataset


def _by_group(
    rows: Partitions, schema: Schema, split: TableSplit | None, seed: int
) -> tuple[Partitions, Census, Groups | None]:
    """Keep each group in one split. The draw is repeated if it holds out a stand-in that has very many rows."""
    for draw in range(_MOST_DRAWS):
        groups = split.groups(seed + draw) if split else None
        drawn = split.by_group(rows, groups) if split else rows
        counted = staged_rows.census(schema, drawn)
        is_drawn = split and split.sample and not split.sample.is_whole
        if not is_drawn or counted.rows["val"] <= _MOST_VALIDATING * counted.rows.total():
            break
    return drawn, counted, groups


def _placed(
    rows: Partitions, schema: Schema, counted: Census, split: TableSplit | None, stack: contextlib.ExitStack
) -> tuple[Partitions, Census]:
    """Give the rows their final order and split. `split` is None if the user has split them."""
    if not counted.rows:
        return rows, counted
    copies = repeats.count_copies(rows, counted.rows.total())
    placing = split.placing(copies) if split else repeats.Placing(copies, is_split=True, moves_rows=False)
    if copies.need_placing or placing.are_patterns:
        rows = stack.enter_context(placing.placed(rows).cached())
        counted = staged_rows.census(schema, rows)
    if split and not split.group and counted.rows["val"] > staged_rows.MOST_HELD_OUT:
        rows = staged_rows.with_fewer_held_out(rows, staged_rows.MOST_HELD_OUT / counted.rows["val"])
        counted = staged_rows.census(schema, rows)
    return rows, counted


def write_for_evaluation(table: Table, schema: Schema, dataset: Location, *, needs_labels: bool) -> None:
    """Write all of a table as the validation split of a dataset that has a model's own schema."""
    with staged_rows.staged(table, schema, 0, "val", needs_labels=needs_labels).cached() as rows:
        counted = staged_rows.census(schema, rows)
        staged_rows.require_usable(schema, counted)
        if not counted.rows:
            raise UsageError(f"The table has no rows {'with a label ' if schema.label else ''}to evaluate on.")
        _write(staged_rows.usable(rows), schema, counted, _fingerprint(schema, counted, {}), dataset, seed=0)


def both_splits(
    table: Table, val_table: Table | None, schema: Schema, seed: int, others: Sequence[str] = (), *, needs_labels: bool
) -> Partitions:
    """Read the rows that train and those that validate."""
    stage = functools.partial(staged_rows.staged, schema=schema, seed=seed, needs_labels=needs_labels)
    if val_table is None:
        return stage(table, split=None, others=others)
    return stage(table, split="train").union(stage(val_table, split="val"))


def _fingerprint(schema: Schema, counted: Census, files: Mapping[str, bytes]) -> str:
    columns = [column.identity() for column in schema.columns]
    content = [schema.layout, columns, counted.rows, counted.hashes, encoding_files.digests(files)]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _write(
    rows: Partitions, schema: Schema, counted: Census, fingerprint: str, dataset: Location, **facts: Any
) -> None:
    """Write the files, then Petastorm's description of them, and last the manifest, with these `facts` in it."""
    splits = write_splits(rows, counted, Target(schema, fingerprint, dataset))
    for name, split in splits.items():
        (dataset / name / "_common_metadata").write(common_metadata(split, schema))
    Manifest(fingerprint=fingerprint, schema=schema, source="a table", splits=splits, **facts).write(dataset)


def write_splits(rows: Partitions, counted: Census, target: Target) -> dict[str, Split]:
    """Write the rows' files, and describe each split that has any."""
    counts = [max(1, ceil_div(counted.bytes[split], shards.FILE_BYTES)) for split in SPLITS]
    placed = rows.map(functools.partial(_with_files, counts), rows.schema.append(pa.field(_FILE, pa.int64())))
    write = functools.partial(_write_files, target._replace(least_groups=ceil_div(target.least_groups, counts[0])))
    written = [file for some in placed.grouped([_FILE], 2 * sum(counts), [ORDER]).results(write) for file in some]
    splits = {}
    for name in filter(counted.rows.get, SPLITS):
        own = sorted((each for each in written if each.split == name), key=lambda each: each.file.name)
        if sum(each.hashes for each in own) != counted.hashes[name]:
            raise UsageError("The DataFrame gave other rows the second time. Cache it, or save it first.")
        by_class = sum((each.class_rows for each in own), Counter[int]())
        class_rows = tuple(by_class[index] for index in range(len(target.schema.classes)))
        splits[name] = Split(rows=counted.rows[name], class_rows=class_rows, files=tuple(each.file for each in own))
    return splits


def _with_files(counts: list[int], batches: Batches) -> Batches:
    """Number each row's file: the even numbers train, and the odd ones validate."""
    for batch in batches:
        split = arrays.flags(batch[IS_VAL]).astype(np.int64)
        files = 2 * (hashes_in(batch) % np.array(counts, np.uint64)[split]).astype(np.int64) + split
        yield pa.RecordBatch.from_arrays([*batch.columns, pa.array(files)], [*batch.schema.names, _FILE])


def _write_files(target: Target, batches: Batches) -> list[_WrittenFile]:
    written = []
    for file, pieces in itertools.groupby(_pieces(batches), lambda piece: piece[_FILE][0].as_py()):
        (rows,) = pa.Table.from_batches(list(pieces)).combine_chunks().to_batches()
        place = target.dataset / SPLITS[file % 2] / f"{target.prefix}{file // 2:05d}.parquet"
        written.append(_write_file(target, place, rows))
    return written


def _pieces(batches: Batches) -> Iterator[pa.RecordBatch]:
    """Cut batches wherever the rows' file changes."""
    for batch in batches:
        start = 0
        for rows in batch[_FILE].value_counts().field("counts").to_pylist():
            yield batch.slice(start, rows)
            start += rows


def _write_file(target: Target, place: Location, rows: pa.RecordBatch) -> _WrittenFile:
    schema = target.schema
    class_rows: Counter[int] = Counter()

    def row_group(run: range) -> Rows:
        stored: Rows = {}
        for column, values in zip(schema.columns, rows.slice(run.start, len(run)).columns, strict=False):
            stored |= column.unstaged(values)
        if schema.classes:
            labels = stored[LABEL].flatten() if arrays.is_list(stored[LABEL].type) else stored[LABEL]
            class_rows.update(labels.to_numpy().tolist())
        return stored

    orders = hashes_in(rows)
    digest = hashlib.sha256(target.fingerprint.encode() + orders.tobytes()).hexdigest()
    sizes = staged_rows.row_bytes(schema, rows).tolist()
    file = write_file(place, schema.arrow_schema(), sizes, row_group, digest, target.least_groups)
    return _WrittenFile(place.parent.name, file, sum(orders.tolist()), class_rows)
