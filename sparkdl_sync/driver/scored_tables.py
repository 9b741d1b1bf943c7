"""Adds a model's results to a table: a Spark DataFrame, or a pandas one."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sparkdl_sync.columns.chat import USUAL_COLUMNS
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.console import say
from sparkdl_sync.driver import given_tables
from sparkdl_sync.driver.prediction_output import NAMES, PREFIX
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.model_card import Exported, ModelCard
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.sources import image_columns
from sparkdl_sync.sources.remarks import count_remarks, say_remarks
from sparkdl_sync.sources.survey import checked_against
from sparkdl_sync.sources.table import Binding, Table, from_pandas, is_pandas_frame, is_spark_frame
from sparkdl_sync.storage import Location

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import DataFrame

    from sparkdl_sync.cluster.spark.scoring import Predict
    from sparkdl_sync.serving.large_models import InStorage


def transform(
    frame: Any,
    exported: Exported,
    inputs: Sequence[str] | None = None,
    names: Sequence[str] = NAMES,
    folder: Location | None = None,
) -> Any:
    """Add a model's results to a DataFrame. `names` are for the prediction, the probability and the error."""
    if is_pandas_frame(frame):
        return _scored_here(frame, exported, inputs, names)
    if not is_spark_frame(frame):
        raise UsageError(f"transform takes a Spark or a pandas DataFrame, not a {type(frame).__name__}.")
    table = given_tables.table_of(frame)
    return scored_on_spark(frame, table, exported, inputs_in(table, exported, inputs), names, folder, "vector")


def inputs_in(table: Table, exported: Exported, named: Sequence[str] | None) -> Schema:
    """Give a model's inputs, read from the columns that were named. An image or a text may go by any name."""
    inputs = exported.card.inputs
    named = named or exported.recipe.scored_columns(table)
    if not named and inputs.is_one_image and inputs.sources == ["image"]:
        named = [image_columns.image_column(table.partitions.schema, "the DataFrame", "inputCols")]
    if not named and inputs.is_chat and not table.has(inputs.sources[0]):
        named = list(filter(table.has, USUAL_COLUMNS))[:1]
    return inputs.with_sources(named) if named else inputs


def scored_on_spark(
    frame: DataFrame,
    table: Table,
    exported: Exported,
    inputs: Schema,
    names: Sequence[str],
    folder: Location | None,
    values_as: str,
) -> DataFrame:
    """Add the results to a table's DataFrame, whose other columns never leave the JVM.

    `folder` holds the model. Executors read a large one from there, unless it is a path that they may not see.
    """
    from sparkdl_sync.cluster.spark.resources import is_local
    from sparkdl_sync.cluster.spark.scoring import with_scores
    from sparkdl_sync.serving.large_models import for_executors

    exported.recipe.stored_spec(exported)  # It says now if a transform is missing.
    assert exported.key  # Computed once here, and not in every task.
    is_reachable = folder and (not folder.is_local or is_local(frame.sparkSession.conf.get("spark.master", "")))
    binding = table.bound(inputs)
    predict = functools.partial(_predict, for_executors(exported, folder if is_reachable else None), inputs, binding)
    if values_as == "highest" and exported.card.outputs.thresholds:
        predict = functools.partial(_with_chosen_probability, exported.card.outputs, predict)
    added = added_names(table, exported.card, names)
    return with_scores(frame, binding.selected, predict, exported.card.results, added, values_as)


def added_names(table: Table, card: ModelCard, names: Sequence[str]) -> dict[str, str]:
    """Name the column for each of the card's results that is shown. None of a user's columns is replaced."""
    prediction, probability, error = names
    wanted = {"prediction": prediction, "values": probability if card.has_probabilities else "", "error": error}
    if card.embedding:
        wanted = {"values": "embedding", "error": error}
    if card.schema.is_chat:
        wanted = {"prediction": "generated" if prediction == NAMES[0] else prediction, "error": error}
    added = {}
    for part, name in filter(all, wanted.items()):
        added[part] = added_name(card, name)
        if table.has(added[part]):
            raise UsageError(f"The table already has a column {table.field(added[part]).name}. Drop or rename it.")
        if added[part] != name:
            say(f"The model was trained with a column {name}, so its own is called {added[part]}.")
    return added


def added_name(card: ModelCard, name: str) -> str:
    """Give a result's column a prefix if the model was trained with a column of its name."""
    return PREFIX + name if name.casefold() in map(str.casefold, card.schema.sources) else name


def _predict(
    model: Exported | InStorage,
    inputs: Schema,
    binding: Binding,
    batches: Iterable[pa.RecordBatch],
    device: str,
    threads: int,
) -> Iterator[pa.RecordBatch]:
    """An executor loads the model once, and keeps it."""
    from sparkdl_sync.serving.predictor import predictor

    return predictor(model, device, threads).predict(map(binding, batches), inputs)


def _with_chosen_probability(outputs: Outputs, predict: Predict, *arguments: Any) -> Iterator[pa.RecordBatch]:
    """Keep only the predicted class's probability, which thresholds may have chosen though it is not the highest."""
    for results in predict(*arguments):
        chosen = [values and [values[outputs.choices(values)]] for values in results["values"].to_pylist()]
        yield pa.RecordBatch.from_arrays([results["prediction"], chosen, results["error"]], schema=results.schema)


def _scored_here(
    frame: pd.DataFrame, exported: Exported, named: Sequence[str] | None, names: Sequence[str]
) -> pd.DataFrame:
    import torch

    from sparkdl_sync.engine.randomness import kept_randomness
    from sparkdl_sync.serving.predictor import predictor

    table = from_pandas(frame)
    inputs = checked_against(inputs_in(table, exported, named), table)
    added = added_names(table, exported.card, names)
    with kept_randomness():
        results = predictor(exported, "cpu", torch.get_num_threads())(table.cells(inputs), inputs).to_pandas()
    say_remarks(count_remarks(table, inputs, exported.files))
    return frame.assign(**{name: results[part].to_numpy() for part, name in added.items()})
