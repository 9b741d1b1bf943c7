"""Turns a DataFrame of numbers into a dataset whose order does not depend on its partitions."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as f

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.cluster.spark import repeats
from sparkdl_sync.cluster.spark.job_errors import explain
from sparkdl_sync.console import say, some
from sparkdl_sync.dataset.manifest import DataFile, Manifest, Split, Table, is_dataset
from sparkdl_sync.dataset.writing.table_writer import write_files
from sparkdl_sync.errors import UsageError
from sparkdl_sync.schedule.shards import FILE_BYTES
from sparkdl_sync.sources.image_columns import require_column
from sparkdl_sync.sources.layouts.found import MAX_CLASSES
from sparkdl_sync.storage import Location

_EXACT_IN_FLOAT32 = 2**24
# It writes rows that are sorted by file, and yields the description of each file.
WriteFiles = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]
_SCALARS = (types.NumericType, types.BooleanType)


class _Tally(NamedTuple):
    rows: int
    val: int
    total: Decimal  # the sum of the rows' hashes

    @property
    def counts(self) -> dict[str, int]:
        return {"train": self.rows - self.val, "val": self.val}


def column(name: str) -> Column:
    """Give the column of exactly this name, which may hold dots or backticks."""
    return f.col(quoted(name))


def quoted(name: str) -> str:
    """Spell a column's name for SQL."""
    return f"`{name.replace('`', '``')}`"


def numbers(frame: DataFrame, name: str, kind: str = "float") -> Column:
    """Give a numeric, array or Spark ML vector column as an array."""
    stored = frame.schema[require_column(name, frame.columns, "The DataFrame")].dataType
    if isinstance(stored, _SCALARS):
        return f.array(column(name).cast(kind))
    if isinstance(stored, types.ArrayType) and isinstance(stored.elementType, _SCALARS):
        return column(name).cast(f"array<{kind}>")
    if type(stored).__name__ == "VectorUDT":
        from pyspark.ml.functions import vector_to_array

        return f.when(column(name).isNotNull(), vector_to_array(column(name)).cast(f"array<{kind}>"))
    raise UsageError(
        f"The column {name} has the type {stored.simpleString()}, and a feature is a number, an array of numbers "
        "or a vector. Cast it, leave it out, or give a dict of features with sds.Category for it."
    )


def grouped(frame: DataFrame, names: Sequence[str]) -> list[list[str]]:
    """Group neighbouring columns of single numbers. Any other column is a group by itself.

    Spark plans and compiles an expression for each column, which takes minutes for thousands. It hashes an array as
    it does its values one by one, so the grouping changes no row's hash.
    """
    scalars = {field.name for field in frame.schema if isinstance(field.dataType, _SCALARS)}
    groups: list[list[str]] = []
    for are_scalars, run in itertools.groupby(names, scalars.__contains__):
        members = list(run)
        groups += [members] if are_scalars else [[name] for name in members]
    return groups


def as_array(frame: DataFrame, group: Sequence[str], kind: str = "float") -> Column:
    """Give a group of columns as one array."""
    if len(group) == 1:
        return numbers(frame, group[0], kind)
    types_of = {field.name: field.dataType for field in frame.schema}
    # Spark compiles one cast far quicker than many. Within an array of mixed types, a long would be rounded twice.
    is_one_type = len({types_of[name] for name in group}) == 1
    values = (quoted(name) if is_one_type else f"cast({quoted(name)} as {kind})" for name in group)
    return f.expr(f"cast(array({', '.join(values)}) as array<{kind}>)")


def write_table(
    frame: DataFrame,
    val_frame: DataFrame | None,
    features: Sequence[str],
    label: str,
    seed: int,
    folder: Location,
    recorded: str | None = None,
    *,
    has_embeddings: bool = False,
) -> Location:
    """Write a dataset in `folder`. Its name follows from its content, so that the same rows are written once.

    `recorded` is the fingerprint of the run that is being resumed. The first release kept all the copies of a row
    together, and a run that began so goes on so.
    """
    label_type = frame.schema[require_column(label, frame.columns, "The DataFrame")].dataType
    named = isinstance(label_type, types.StringType)
    # An autoencoder predicts its only input. Beside other features, the label gives the answer away.
    if label in features and len(features) > 1:
        raise UsageError(f"The label {label} is also a feature. Leave it out of the features.")

    groups = grouped(frame, features)
    if val_frame is not None and grouped(val_frame, features) != groups:
        groups = [[name] for name in features]  # Each column then gets its own error.

    def hashed(source: DataFrame) -> DataFrame:
        parts = [as_array(source, group).alias(f"x{i}") for i, group in enumerate(groups)]
        target = column(label) if named else numbers(source, label, "double")
        rows = source.select(*parts, target.alias("label"))
        return rows.withColumn("order", f.xxhash64(f.lit(seed), *rows.columns))

    rows = with_split(hashed(frame), None if val_frame is None else hashed(val_frame))
    with computed_once(rows):
        table, tally, largest = _surveyed(rows, groups, label, named)
        if largest >= _EXACT_IN_FLOAT32:
            frames = [frame] if val_frame is None else [frame, val_frame]
            are_ids = has_embeddings and recorded is None
            _warn_of_large_integers(frames, features, None if named else label, are_ids=are_ids)
        return _write_rows(rows, table, tally, seed, folder, recorded, hold_out=val_frame is None)


@contextlib.contextmanager
def computed_once(rows: DataFrame) -> Iterator[None]:
    """Keep a DataFrame's rows for the block, which reads them several times."""
    rows.persist()
    try:
        yield
    finally:
        rows.unpersist()


def _write_rows(
    rows: DataFrame, table: Table, tally: _Tally, seed: int, folder: Location, recorded: str | None, *, hold_out: bool
) -> Location:
    named = isinstance(rows.schema["label"].dataType, types.StringType)
    by_class = class_rows(rows) if named else {}
    classes = sorted({name for name, _ in by_class})

    def fingerprint_of(tally: _Tally) -> str:
        identity = json.dumps([table.model_dump(), tally.counts, str(tally.total), classes, seed])
        return hashlib.sha256(identity.encode()).hexdigest()

    if fingerprint_of(tally) != recorded:
        spread = repeats.spread(rows, tally.rows, hold_out=hold_out)
        if spread is not None:
            rows = spread
            tally = _Tally(*rows.agg(*_tally_measures().values()).collect()[0])
            by_class = class_rows(rows) if named else {}
    if not 0 < tally.val < tally.rows:
        raise too_few(tally.rows)
    counts = tally.counts
    fingerprint = fingerprint_of(tally)
    dataset = folder / f"table-{fingerprint[:16]}"
    if is_dataset(dataset):
        return dataset
    row_bytes = 4 * table.width + 8  # The features are float32, and the label is float64.
    file_count = ceil_div(counts["train"] * row_bytes, FILE_BYTES)
    values = [f.concat(*(key for key in rows.columns if key.startswith("x"))).alias("features"), f.col("label")]
    files, written_total = written(rows, values, file_count, functools.partial(write_files, dataset, classes))
    splits = {
        name: Split(rows=size, class_rows=tuple(by_class.get((c, name), 0) for c in classes), files=files.get(name, ()))
        for name, size in counts.items()
    }
    require_same_rows(splits, written_total, int(tally.total))
    manifest = Manifest(
        fingerprint=fingerprint,
        seed=seed,
        classes=tuple(classes),
        typical_side=0,
        side_range=(0, 0),
        skipped=0,
        source="a table",
        table=table,
        splits=splits,
    )
    manifest.write(dataset)
    return dataset


def with_split(rows: DataFrame, val_rows: DataFrame | None) -> DataFrame:
    """Give all the rows, each with its `split`. Without `val_rows`, a row's hash `order` may hold it out."""
    if val_rows is not None:
        return rows.withColumn("split", f.lit("train")).union(val_rows.withColumn("split", f.lit("val")))
    is_held_out = f.pmod(f.xxhash64("order"), f.lit(repeats.HELD_OUT_OF)) == 0
    return rows.withColumn("split", f.when(is_held_out, "val").otherwise("train"))


def require_same_rows(splits: Mapping[str, Split], written_hashes: int, counted_hashes: int) -> None:
    """Check that the rows that were written are those that were counted."""
    if written_hashes != counted_hashes or any(sum(split.group_rows) != split.rows for split in splits.values()):
        raise UsageError("The DataFrame gave other rows the second time. Cache it, or save it first.")


def class_rows(rows: DataFrame) -> dict[tuple[str, str], int]:
    """Count the rows by their label and their split."""
    by_class = rows.groupBy("label", "split").count().limit(2 * MAX_CLASSES).collect()
    return {(row["label"], row["split"]): row["count"] for row in by_class}


def _tally_measures() -> dict[str, Column]:
    return {
        "rows": f.count("*"),
        "val": f.count(f.when(f.col("split") == "val", 1)),
        "total": f.sum(f.col("order").cast("decimal(38,0)")),
    }


def too_few(rows: int) -> UsageError:
    """Give the error for a table that leaves a split empty."""
    return UsageError(f"The data has {rows} rows, too few to train and validate on. Give more, or val_data.")


def _surveyed(rows: DataFrame, groups: Sequence[Sequence[str]], label: str, named: bool) -> tuple[Table, _Tally, float]:
    """Find in one pass every column's width and its bad values, and the largest magnitude of any."""
    names = {f"x{i}": group for i, group in enumerate(groups)} | {"label": [label]}
    measures = _tally_measures()
    for key in names:
        is_array = key != "label" or not named
        size = f.size(key) if is_array else f.lit(1)
        is_bad = _has_bad_value(key) if is_array else f.col(key).isNull()
        measures |= {f"{key} bad": f.count(f.when(is_bad, 1)), f"{key} least": f.min(size), f"{key} most": f.max(size)}
        if is_array:
            measures |= {f"{key} low": f.min(f.array_min(key)), f"{key} high": f.max(f.array_max(key))}
    if not named:
        measures["fractions"] = f.count(f.when(f.exists("label", lambda x: x != f.rint(x)), 1))
    seen = dict(zip(measures, rows.agg(*measures.values()).collect()[0], strict=True))
    if not seen["rows"]:
        raise too_few(0)
    for key, group in names.items():
        if seen[f"{key} bad"] or math.inf in (-(seen.get(f"{key} low") or 0), seen.get(f"{key} high")):
            name, bad = _first_bad_column(rows, key, group) if f"{key} low" in seen else (label, seen[f"{key} bad"])
            raise UsageError(
                f"The column {name} is null, NaN or infinite in {bad:,} of {seen['rows']:,} rows. "
                "Drop or fill those, with dropna() or fillna()."
            )
        if not 0 < seen[f"{key} least"] == seen[f"{key} most"]:
            raise UsageError(
                f"The column {group[0]} has {seen[f'{key} least']} to {seen[f'{key} most']} values in a row. Pad it; "
                "or, for a feature, give a dict of features, in which it is padded for you."
            )
    table = Table(
        features=tuple(itertools.chain(*groups)),
        width=sum(seen[f"x{i} most"] for i in range(len(groups))),
        label=label,
        label_width=seen["label most"],
        label_range=(seen.get("label low", 0), seen.get("label high", 0)),
        whole_labels=not seen.get("fractions"),
    )
    largest = max(abs(value) for name, value in seen.items() if name.endswith((" low", " high")))
    return table, _Tally(seen["rows"], seen["val"], seen["total"]), largest


def _has_bad_value(key: str) -> Column:
    """Tell whether an array is null, or holds a null or a NaN. Spark would interpret a lambda for every value."""
    return f.coalesce(f.array_contains(key, f.lit(math.nan).cast("float")), f.lit(True))


def _first_bad_column(rows: DataFrame, key: str, group: Sequence[str]) -> tuple[str, int]:
    """Name the first of a group's columns that has a value which is not a finite number, and count its rows."""

    def is_bad(value: Column) -> Column:
        return value.isNull() | f.isnan(value) | (f.abs(value) == math.inf)

    if len(group) == 1:
        return group[0], rows.where(f.col(key).isNull() | f.exists(key, is_bad)).count()
    counts = rows.select(f.posexplode(key)).where(is_bad(f.col("col"))).groupBy("pos").count()
    position, bad = counts.orderBy("pos").limit(1).collect()[0]
    return group[position], bad


def _warn_of_large_integers(
    frames: Sequence[DataFrame], features: Sequence[str], label: str | None, *, are_ids: bool
) -> None:
    """Name the columns with whole numbers that float32 cannot tell from their neighbours."""
    names = [*features, label] if label else features
    large = {name for frame in frames for name in _with_large_integers(frame, names)}
    inputs = [name for name in features if name in large]
    if are_ids and len(inputs) == len(features):
        raise UsageError(
            f"The column {some(inputs)} has ids above {_EXACT_IN_FLOAT32:,}, which would merge with their neighbours: "
            f"a list of features reaches the model as float32. Give features={{'id': sds.Category({inputs[0]!r})}}, "
            f"or {{'id': {inputs[0]!r}}} for the ids as they are."
        )
    if inputs:
        say(
            f"Warning: there are whole numbers above {_EXACT_IN_FLOAT32:,} in {some(inputs)}. "
            "The model gets features as float32, in which such numbers merge with their neighbours. "
            "Give ids in a dict of features, which keeps their type; shift or scale quantities."
        )
    if label in large:
        say(
            f"Warning: the label {label} has whole numbers above {_EXACT_IN_FLOAT32:,}, which lose their last digits "
            "in float32. Shift or scale it."
        )


def _with_large_integers(frame: DataFrame, names: Sequence[str]) -> list[str]:
    """Give the columns that have large values, all of them whole. A column of float32 has nothing more to lose."""
    types_of = dict(frame.dtypes)
    groups = grouped(frame, [name for name in names if types_of[name] not in ("float", "array<float>")])
    found = []
    for group in groups:
        cells = frame.select(f.posexplode(as_array(frame, group, "double"))).where(f.abs("col") > _EXACT_IN_FLOAT32)
        by_column = cells.groupBy(f.col("pos") if len(group) > 1 else f.lit(0).alias("pos"))
        answers = by_column.agg(f.min(f.col("col") == f.rint("col"))).collect()
        found += [group[position] for position, is_whole in answers if is_whole]
    return found


def written(
    rows: DataFrame, values: Sequence[Column], files: int, write: WriteFiles
) -> tuple[dict[str, tuple[DataFile, ...]], int]:
    """Write the files. Give those of each split, and the sum of the hashes of the rows in them."""
    path = f.format_string("%s/part-%05d.parquet", "split", f.pmod("order", f.lit(files)))
    joined = rows.select(path.alias("file"), "order", *values)
    ordered = joined.repartition(2 * files, "file").sortWithinPartitions("file", "order")
    try:
        summing = functools.partial(_write_and_sum, write)
        done = ordered.mapInArrow(summing, "path string, file string, total string").collect()
    except Exception as error:
        raise explain(error) from None
    found = [(row.path.partition("/")[0], DataFile.model_validate_json(row.file)) for row in sorted(done)]
    by_split = {name: tuple(file for split, file in found if split == name) for name in ("train", "val")}
    return by_split, sum(int(row.total) for row in done)


def _write_and_sum(write: WriteFiles, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Write a task's files. Each description comes with the sum of the hashes that were read since the last."""
    sums: list[int] = []

    def summing() -> Iterator[pa.RecordBatch]:
        for batch in batches:
            sums.append(sum(batch["order"].to_pylist()))
            yield batch

    for described in write(summing()):
        yield pa.RecordBatch.from_pydict(described.to_pydict() | {"total": [str(sum(sums))]})
        sums.clear()
