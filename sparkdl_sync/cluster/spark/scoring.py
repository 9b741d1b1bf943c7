"""Adds a model's predictions to a DataFrame. Its other columns never leave the JVM."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as f
from pyspark.sql.pandas.types import from_arrow_schema

from sparkdl_sync.cluster.launch import hardware
from sparkdl_sync.cluster.spark.executors import spark_uri
from sparkdl_sync.cluster.spark.job_errors import explain
from sparkdl_sync.cluster.spark.partitions import arrow_schema, column, is_vector
from sparkdl_sync.columns import arrays
from sparkdl_sync.storage import Location

_RESULT = "_sparkdl_scores"
# Given batches, a device and a number of threads, it yields as many rows of `prediction`, `values` and `error`.
Predict = Callable[[Iterable[pa.RecordBatch], str, int], Iterator[pa.RecordBatch]]


def task_processor() -> tuple[str, int]:
    """Give this task's device, which is its GPU if Spark gave it one, and its number of cores."""
    context = TaskContext.get()
    resource = context.resources().get("gpu") if context else None
    cores = min(int(context.cpus()) if context else 1, hardware.host_cores())
    if resource is None:
        return "cpu", cores
    return f"cuda:{hardware.cuda_index(resource.addresses[0])}", cores


def with_scores(
    frame: DataFrame, sources: list[str], predict: Predict, results: pa.Schema, names: dict[str, str], values_as: str
) -> DataFrame:
    """Add each of the `results` that `names` gives a name. The values are a "vector", "floats" or their "highest"."""
    from pyspark.ml.functions import array_to_vector

    result = f.col(_RESULT)
    values = result["values"]
    forms = {
        "vector": f.when(values.isNotNull(), array_to_vector(values)),
        "floats": values.cast("array<float>"),
        "highest": f.array_max(values),
    }
    added = {name: forms[values_as] if part == "values" else result[part] for part, name in names.items()}
    return frame.withColumn(_RESULT, _scored(frame, sources, predict, results)).withColumns(added).drop(_RESULT)


def write_parquet(frame: DataFrame, folder: Location) -> None:
    """Compute and write a DataFrame. A failure is given without Spark's pages of Java stack."""
    try:
        frame.write.parquet(spark_uri(folder))
    except Exception as error:
        raise explain(error) from None


def _scored(frame: DataFrame, sources: list[str], predict: Predict, results: pa.Schema) -> Column:
    """Give a struct column of the results. Spark 3 can add a column only through pandas."""
    spark_types = {field.name: field.dataType for field in frame.schema}
    arrow_types = {field.name: field.type for field in arrow_schema(frame)}

    def batch_of(cells: pd.DataFrame) -> pa.RecordBatch:
        columns = [
            _from_pandas(series, arrow_types[name]) for name, (_, series) in zip(sources, cells.items(), strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, names=sources)

    def apply(batches: Iterator[Any]) -> Iterator[Any]:
        for scored in predict(map(batch_of, batches), *task_processor()):
            yield scored.to_pandas()

    # Spark tells the kind of function by these, and cannot read them as text.
    apply.__annotations__ = {"batches": Iterator[pd.DataFrame], "return": Iterator[pd.DataFrame]}
    udf: Any = f.pandas_udf(apply, from_arrow_schema(results))  # type: ignore[attr-defined]
    cells = (_for_pandas(column(name), spark_types[name]).alias(f"c{number}") for number, name in enumerate(sources))
    # Otherwise Spark would run it again for each field that is taken from it.
    scored: Column = udf.asNondeterministic()(f.struct(*cells))
    return scored


def _for_pandas(cells: Column, kind: types.DataType) -> Column:
    """Send as text what pandas would spoil: it rounds long numbers beside a null, and moves times to a zone."""
    if is_vector(kind):
        return f.unwrap_udt(cells)
    if isinstance(kind, types.TimestampType):
        return f.unix_micros(cells).cast("string")
    if isinstance(kind, types.LongType | types.TimestampNTZType | types.DateType):
        return cells.cast("string")
    return cells.cast("array<string>") if kind.simpleString() == "array<bigint>" else cells


def _from_pandas(series: pd.Series, kind: pa.DataType) -> pa.Array:
    """Undo `_for_pandas`."""
    if pa.types.is_timestamp(kind) and kind.tz:
        return _array(series, pa.string()).cast(pa.int64()).cast(kind)
    if pa.types.is_int64(kind) or arrays.is_time(kind):
        return _array(series, pa.string()).cast(kind)
    if arrays.is_list(kind) and pa.types.is_int64(kind.value_type):
        return _array(series, pa.list_(pa.string())).cast(pa.list_(pa.int64()))
    return _array(series, kind)


def _array(series: pd.Series, kind: pa.DataType) -> pa.Array:
    values = pa.array(series, kind, from_pandas=True)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
