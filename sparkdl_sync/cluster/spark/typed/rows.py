"""Reads a DataFrame into the rows that a typed dataset stores, and checks them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as f

from sparkdl_sync.cluster.spark.tables import computed_once
from sparkdl_sync.cluster.spark.typed import columns
from sparkdl_sync.console import count, say
from sparkdl_sync.dataset.typed import Feature, Typed
from sparkdl_sync.errors import UsageError


def feature_keys(typed: Typed) -> dict[str, Feature]:
    """Name the features' columns in Spark, where a user's names could clash with ours. A sparse one has two."""
    stored = [feature for feature in typed.features for _ in feature.fields()]
    return {f"x{number}": feature for number, feature in enumerate(stored)}


def value_keys(typed: Typed) -> list[str]:
    """Name all the stored columns, in the order of the dataset's schema."""
    return [*feature_keys(typed), *(["label"] if typed.label else []), *(["weight"] if typed.weight else [])]


def stored_rows(frame: DataFrame, typed: Typed, seed: int) -> DataFrame:
    """Give the stored values of each row, its `problem`, and its hash `order`."""
    readings = [columns.read_feature(frame, feature) for feature in typed.features]
    if typed.label:
        readings.append(columns.read_label(frame, typed.label))
    if typed.weight:
        if typed.weight.casefold() not in map(str.casefold, frame.columns):
            say(f"The rows to validate on have no column {typed.weight}, so they all weigh the same.")
            frame = frame.withColumn(typed.weight, f.lit(1.0))
        readings.append(columns.read_weight(frame, typed.weight))
    keys = value_keys(typed)
    values = [value for reading in readings for value in reading.values]
    named = (value.alias(key) for key, value in zip(keys, values, strict=True))
    rows = frame.select(*named, columns.first_problem(readings).alias("problem"))
    # Spark's hash passes over nulls and joins arrays end to end, so alone it would take different rows for one.
    outlines = [_outline(key, kind) for key, kind in rows.dtypes if key in keys]
    return rows.withColumn("order", f.xxhash64(f.lit(seed), *keys, *outlines))


def _outline(key: str, kind: str) -> Column:
    return f.transform(key, lambda value: value.isNull()) if kind.startswith("array") else f.col(key).isNull()


@contextlib.contextmanager
def checked(rows: DataFrame, typed: Typed, *, for_recipe: bool) -> Iterator[DataFrame]:
    """Compute the rows once, for the block, and refuse any that cannot be used. A recipe leaves out the unlabelled."""
    with computed_once(rows):
        is_unlabelled = f.col("label").isNull() if for_recipe else f.lit(False)
        problem = f.when(is_unlabelled, "").otherwise(f.col("problem"))
        problems = {row[0]: row[1] for row in rows.groupBy(problem).count().collect()}
        total = sum(problems.values())
        if reasons := sorted(filter(None, problems)):
            raise UsageError(
                f"The column {reasons[0]} in {problems[reasons[0]]:,} of {total:,} rows. "
                "Drop or mend those, as with dropna() or fillna()."
            )
        if "" in problems and typed.label:
            say(f"Left out {count(problems[''], 'row')} with no {typed.label.column}.")
        yield rows.where(~is_unlabelled).drop("problem")
