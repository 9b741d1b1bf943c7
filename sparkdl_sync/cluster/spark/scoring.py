"""Adds a model's predictions to a DataFrame. Its other columns never leave the JVM."""

from __future__ import annotations

import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import pandas as pd
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as f

from sparkdl_sync.cluster.launch import hardware
from sparkdl_sync.cluster.spark.dataframes import arrow_schema
from sparkdl_sync.cluster.spark.executors import spark_uri
from sparkdl_sync.cluster.spark.job_errors import explain
from sparkdl_sync.cluster.spark.tables import as_array, column, grouped
from sparkdl_sync.cluster.spark.typed import columns, recipes
from sparkdl_sync.dataset.typed import PROBLEM, Typed
from sparkdl_sync.errors import UsageError
from sparkdl_sync.serving import predictions
from sparkdl_sync.sources import image_columns
from sparkdl_sync.sources.image_cells import read_cell
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.card_columns import scored_columns

_AT_ONCE = 256
_RESULT = "_sparkdl_scores"
# Given rows, a device and a number of threads, it gives each row's values and error.
ScoreRows = Callable[[Sequence[Any], str, int], Sequence[tuple[list[float] | None, str | None]]]


def task_processor() -> tuple[str, int]:
    """Give this task's device, which is its GPU if Spark gave it one, and its number of cores."""
    context = TaskContext.get()
    resource = context.resources().get("gpu") if context else None
    cores = min(int(context.cpus()) if context else 1, hardware.host_cores())
    if resource is None:
        return "cpu", cores
    return f"cuda:{hardware.cuda_index(resource.addresses[0])}", cores


def with_scores(
    frame: DataFrame,
    card: dict[str, Any],
    inputs: Sequence[str] | None,
    score: ScoreRows,
    names: Sequence[str],
    *,
    top: bool,
) -> DataFrame:
    """Add the columns of the prediction, the probability and the error. An empty name leaves its column out.

    An embedding takes the place of the first two. With `top`, it is an array and not a vector.
    """
    from pyspark.ml.functions import array_to_vector

    if predictions.is_embedding(card):
        names = ["", "embedding", names[-1]]
    if taken := [name for name in names if name in frame.columns]:
        raise UsageError(f"The DataFrame already has a column {taken[0]}. Drop or rename it.")
    result = f.col(_RESULT)
    values = result["values"]
    shown: Column | None = f.when(values.isNotNull(), array_to_vector(values))
    if predictions.is_embedding(card):
        shown = values.cast("array<float>") if top else shown
    elif not predictions.has_probabilities(card):
        shown = None
    elif top:
        shown = f.array_max(values)
    added = zip(names, [result["prediction"], shown, result["error"]], strict=True)
    frame = frame.withColumn(_RESULT, _scored(frame, card, inputs, score))
    return frame.withColumns({name: value for name, value in added if name and value is not None}).drop(_RESULT)


def write_parquet(frame: DataFrame, folder: Location) -> None:
    """Compute and write a DataFrame. A failure is given without Spark's pages of Java stack."""
    try:
        frame.write.parquet(spark_uri(folder))
    except Exception as error:
        raise explain(error) from None


def rows_in_order(written: DataFrame, names: Sequence[str]) -> Iterator[Any]:
    """Read some columns of a table in the order in which it was written. Spark would begin with its largest file."""
    reader = written.sparkSession.read.schema(written.schema)
    for file in sorted(written.inputFiles()):
        yield from reader.parquet(urllib.parse.unquote(file)).select(*map(column, names)).toLocalIterator()


def _scored(frame: DataFrame, card: dict[str, Any], inputs: Sequence[str] | None, score: ScoreRows) -> Column:
    """Give a struct column of `prediction`, `values` and `error`."""
    preprocessing = card["preprocessing"]
    if typed := scored_columns(card):
        if "pooling" in card and not inputs:  # A model with no training has never been told its column.
            inputs = [recipes.text_column(frame, {}, frame.columns, named_by="column")]
        source = _typed_source(frame, typed, inputs)
    elif "table" in preprocessing:
        groups = grouped(frame, inputs or preprocessing["table"]["features"])
        source = f.concat(*(as_array(frame, group) for group in groups))
    else:
        source = _image_source(frame, inputs)
    is_table = predictions.takes_table(card)
    kind = predictions.prediction_type(card)

    def prediction(values: list[float] | None) -> Any:
        return None if predictions.is_embedding(card) else values and predictions.prediction(card, kind, values)

    def apply(batches: Iterator[Any]) -> Iterator[Any]:
        device, cores = task_processor()
        for batch in batches:
            cells = batch.to_dict("records") if isinstance(batch, pd.DataFrame) else batch.tolist()
            results: list[tuple[list[float] | None, str | None]] = []
            for start in range(0, len(cells), _AT_ONCE):
                some = cells[start : start + _AT_ONCE]
                results += score(some if is_table else list(map(read_cell, some)), device, cores)
            rows = [(prediction(values), values, error) for values, error in results]
            yield pd.DataFrame(rows, columns=["prediction", "values", "error"], dtype=object)

    # Spark tells the kind of function by these, and cannot read them as text.
    apply.__annotations__ = {"batches": Iterator[pd.Series], "return": Iterator[pd.DataFrame]}
    udf: Any = f.pandas_udf(apply, f"prediction {kind}, values array<double>, error string")  # type: ignore[attr-defined]
    # Otherwise Spark would run it again for each field that is taken from it.
    result: Column = udf.asNondeterministic()(source)
    return result


def _image_source(frame: DataFrame, inputs: Sequence[str] | None) -> Column:
    name = inputs[0] if inputs else image_columns.image_column(arrow_schema(frame), "the DataFrame", "inputCols")
    stored = frame.select(column(name)).schema[0].dataType
    if not isinstance(stored, types.BinaryType | types.StringType | types.StructType):
        raise UsageError("The image column must hold bytes, paths or image structs.")
    return column(name)


def _typed_source(frame: DataFrame, typed: Typed, inputs: Sequence[str] | None) -> Column:
    """Give a struct of the features as training stored them, and of the reason why a row cannot be scored."""
    features = typed.features
    if inputs and typed.layout in ("joined", "single") and len(inputs) == sum(len(each.columns) for each in features):
        remaining = iter(inputs)
        features = tuple(each.read_from(list(islice(remaining, len(each.columns)))) for each in features)
    readings = [columns.read_feature(frame, feature) for feature in features]
    problem = columns.first_problem(readings)
    fields = []
    for feature, reading in zip(features, readings, strict=True):
        for field, value in zip(feature.fields(), reading.values, strict=True):
            usable = f.when(reading.problem.isNull(), value)
            # pandas would turn whole numbers into floats wherever one of them is null.
            if feature.type == "int64" and (feature.kind == "category" or not feature.shape):
                usable = usable.cast("array<string>" if feature.shape else "string")
            fields.append(usable.alias(field.name))
    return f.struct(*fields, problem.alias(PROBLEM))
