"""Spark ML stages. Saved pipelines name these classes by this module, so they must stay in it."""

from __future__ import annotations

import tempfile
import uuid
from collections.abc import Mapping
from typing import Any

from pyspark import ml
from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import (
    HasFeaturesCol,
    HasInputCols,
    HasLabelCol,
    HasPredictionCol,
    HasProbabilityCol,
    HasWeightCol,
)
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame

from sparkdl_sync.api.fitting import fit
from sparkdl_sync.api.results import Run
from sparkdl_sync.cluster.spark.resources import is_local
from sparkdl_sync.columns import kinds
from sparkdl_sync.driver import scored_tables
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.estimator.saving import Reader, Writer
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.storage import locate

# The keyword of `fit` that each of these parameters is passed as.
_FIT_KEYWORDS = {name: name for name in ("loss", "step", "optimizer", "metrics", "epochs", "seed", "workers")} | {
    "inputTransform": "transform",
    "valTransform": "val_transform",
    "batchSize": "batch_size",
    "learningRate": "lr",
}


def _param(name: str, text: str) -> Param[Any]:
    return Param(Params._dummy(), name, text)


class _Stage(HasFeaturesCol, HasInputCols, HasPredictionCol, HasProbabilityCol, MLWritable, MLReadable[Any]):
    errorCol = _param("errorCol", "the column for the reason why a row has no prediction")

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(errorCol="error")
        self.setParams(**params)

    def setParams(self, **params: Any) -> Any:
        """Set parameters by keyword. One that is None is left as it was."""
        for name in params:
            if not self.hasParam(name):
                known = [param.name for param in self.params]
                raise UsageError(
                    f"There is no parameter '{name}'.{did_you_mean(name, known)} Give a run's settings in settings=."
                )
        if isinstance(params.get("features"), Mapping):
            params["features"] = kinds.to_plain(params["features"])
        if params.get("label") is not None:
            params |= kinds.to_plain({"label": params["label"]})
        return self._set(**{name: value for name, value in params.items() if value is not None})

    def write(self) -> Writer:
        """Give the writer that saves this stage."""
        return Writer(self)

    @classmethod
    def read(cls) -> Reader:
        """Give the reader that loads a stage of this class."""
        return Reader(cls)

    def _given(self, name: str) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None

    def _inputs(self) -> list[str] | None:
        return self._given("inputCols") or ([self.getFeaturesCol()] if self.isSet("featuresCol") else None)


class Model(_Stage, ml.Model):
    """A trained model as a pipeline stage. It holds its weights, and so does not need its run."""

    exported: Exported
    run: Run | None = None

    def _transform(self, dataset: DataFrame) -> DataFrame:
        names = [self.getPredictionCol(), self.getProbabilityCol(), self._given("errorCol")]
        scored: DataFrame = scored_tables.transform(dataset, self.exported, self._inputs(), names)
        return scored


class Estimator(_Stage, HasLabelCol, HasWeightCol, ml.Estimator[Model]):
    """Trains with `sds.fit`, in a new run for each call, and gives a `Model`. Every parameter is a keyword."""

    model = _param("model", "a recipe's name, a module, or a function that makes one")
    features = _param("features", "as the dict of features of fit, in place of featuresCol or inputCols")
    label = _param("label", "as the label of fit, in place of labelCol")
    loss = _param("loss", "a function of outputs and labels")
    step = _param("step", "a function of the model and a batch, in place of loss")
    optimizer = _param("optimizer", "sgd, adamw, or a function from parameters to an optimizer")
    metrics = _param("metrics", "names of built-in metrics, or functions of outputs and labels")
    inputTransform = _param("inputTransform", "as the transform of fit")
    valTransform = _param("valTransform", "as the val_transform of fit")
    epochs = _param("epochs", "passes over the data")
    batchSize = _param("batchSize", "rows in a step, over all workers")
    learningRate = _param("learningRate", "the setting lr.base")
    seed = _param("seed", "decides the order, and a factory's first weights")
    workers = _param("workers", "barrier tasks")
    settings = _param("settings", "any other settings of a run, by dotted name")
    runs = _param("runs", "a folder for the runs, which executors can reach; by default a temporary one")

    def __init__(self, model: Any = None, **params: Any) -> None:
        super().__init__(model=model, **params)

    def _fit(self, dataset: DataFrame) -> Model:
        if not self.isDefined("model"):
            raise UsageError('The estimator has no model. Give one, as in Estimator(model="finetune").')
        if not self.isDefined("runs") and not is_local(dataset.sparkSession.conf.get("spark.master", "local")):
            raise UsageError(
                "On a cluster, set runs to a folder that executors can reach, such as hdfs:///user/me/runs."
            )
        runs = locate(self._given("runs") or tempfile.mkdtemp(prefix="sparkdl-sync-"))
        folder = runs / f"{self.uid}-{uuid.uuid4().hex[:8]}"
        options = dict(self._given("settings") or {})
        options |= {keyword: self._given(name) for name, keyword in _FIT_KEYWORDS.items() if self.isDefined(name)}
        label = self.getLabelCol() if self.isSet("labelCol") else self._given("label")
        inputs = self._given("features") or self._inputs()
        weight = options.pop("weightCol", None)
        options["weight"] = self._given("weightCol") or weight or options.get("weight")
        run = fit(self._given("model"), data=dataset, run=str(folder), features=inputs, label=label, **options)
        model = Model()
        model.exported = run._exported
        model.run = run
        return self._copyValues(model)
