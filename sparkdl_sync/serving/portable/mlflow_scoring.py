"""What an MLflow model runs. Models that users have stored name this module and its class."""

from __future__ import annotations

from typing import Any

import pandas as pd
import torch
from mlflow.pyfunc import PythonModel

from sparkdl_sync.serving import predictions
from sparkdl_sync.serving.export import read_exported
from sparkdl_sync.serving.portable.raw_rows import rows_of
from sparkdl_sync.serving.scoring import Scorer
from sparkdl_sync.storage import locate

ARTIFACT = "model"


class Scoring(PythonModel):  # type: ignore[misc]
    """Gives the columns that `Run.transform` adds. `objects` are a user's model and transform, unless stored."""

    _skip_type_hint_validation = True  # The signature says what the columns are.

    def __init__(self, objects: dict[str, Any] | None = None) -> None:
        self._objects = objects

    def load_context(self, context: Any) -> None:
        exported = read_exported(locate(context.artifacts[ARTIFACT]), self._objects)
        self._card = exported.card
        self._scorer = Scorer(exported, torch.device("cpu"))

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        card = self._card
        kind = predictions.prediction_type(card)
        scores = self._scorer.score(rows_of(model_input, card))
        columns = {"prediction": [values and predictions.prediction(card, kind, values) for values, _ in scores]}
        if predictions.has_probabilities(card):
            columns["probability"] = [values for values, _ in scores]
        return pd.DataFrame(columns | {"error": [error for _, error in scores]}, index=model_input.index)
