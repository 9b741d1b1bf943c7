"""What an MLflow model runs. Stored models name this module and its class."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from mlflow.pyfunc import PythonModel

from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.time_text import TimeSpelling, read_seconds
from sparkdl_sync.errors import UsageError
from sparkdl_sync.serving.export import read_exported
from sparkdl_sync.serving.predictor import Predictor
from sparkdl_sync.sources.table import from_pandas
from sparkdl_sync.storage import locate

ARTIFACT = "model"
_WITHOUT_ZONE = "timestamp[us]"


class Scoring(PythonModel):  # type: ignore[misc]
    """Gives the columns that `Run.transform` adds. `objects` are a user's model and transform, unless stored."""

    _skip_type_hint_validation = True  # The signature says what the columns are.

    def __init__(self, objects: dict[str, Any] | None = None) -> None:
        self._objects = objects

    def load_context(self, context: Any) -> None:
        exported = read_exported(locate(context.artifacts[ARTIFACT]), self._objects)
        self._card = exported.card
        self._predictor = Predictor(exported, torch.device("cpu"))

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        inputs = self._card.inputs
        table = from_pandas(model_input)
        cells = dict(table.cells(inputs))
        for feature in inputs.features:
            cells[feature.source] = _as_in_training(feature, cells[feature.source])
        results = self._predictor(cells).to_pydict()
        columns = {"prediction": results["prediction"], "probability": results["values"], "error": results["error"]}
        if not self._card.has_probabilities:
            del columns["probability"]
        return pd.DataFrame(columns, index=model_input.index)


def _as_in_training(feature: Column, cells: pa.Array) -> pa.Array:
    """`spark_udf` does not say whether a time had a zone, so only the type that training had can."""
    if feature.given_type == _WITHOUT_ZONE:
        return cells
    zoned = _in_sessions_zone(cells)
    if zoned is cells or "tz=" in str(feature.given_type):
        return zoned
    as_utc, as_local = (read_seconds(own, TimeSpelling())[0] for own in (cells, zoned))
    if not np.array_equal(as_utc, as_local, equal_nan=True):
        raise UsageError(
            f"spark_udf does not say whether the times in {feature.source} have a zone. "
            "Set spark.sql.session.timeZone to UTC, or give them as strings."
        )
    return cells


def _in_sessions_zone(cells: pa.Array) -> pa.Array:
    """Say where a time is from. `spark_udf` gives the clock's reading in the session's zone, and drops the zone."""
    task = sys.modules["pyspark"].TaskContext.get() if "pyspark" in sys.modules else None
    if task is None or not pa.types.is_timestamp(cells.type) or cells.type.tz:
        return cells
    zone = task.getLocalProperty("spark.sql.session.timeZone")
    moments = cells.cast(pa.timestamp("us"), safe=False).to_pylist()
    if zone is None:  # The session has the machine's own.
        return pa.array([moment and moment.astimezone().isoformat() for moment in moments], pa.string())
    return pa.array([moment and f"{moment} {zone}" for moment in moments], pa.string())
