"""Spark ML stages. Saved pipelines name these classes by this module, so they must stay in it."""

from __future__ import annotations

import re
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
    HasRawPredictionCol,
    HasWeightCol,
)
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame

from sparkdl_sync.api.fitting import fit
from sparkdl_sync.api.results import Run
from sparkdl_sync.cluster.spark.partitions import column
from sparkdl_sync.cluster.spark.resources import is_local
from sparkdl_sync.columns import kinds
from sparkdl_sync.console import say
from sparkdl_sync.driver import scored_tables
from sparkdl_sync.driver.prediction_output import PREFIX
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
# Spark's tuners split the rows by a column of random numbers, and leave it in the rows that they give to `fit`.
_TUNERS_COLUMN = re.compile(r"\w+_[0-9a-f]{12}_rand")


def _param(name: str, text: str) -> Param[Any]:
    return Param(Params._dummy(), name, text)


class _Stage(
    HasFeaturesCol, HasInputCols, HasPredictionCol, HasProbabilityCol, HasRawPredictionCol, MLWritable, MLReadable[Any]
):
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
        raw = self._raw_column(dataset)
        names[1] = names[1] or raw
        scored: DataFrame = scored_tables.transform(dataset, self.exported, self._inputs(), names)
        if raw in ("", names[1]):
            return scored
        # Spark's evaluators only rank the rows by it, so the probabilities serve.
        return scored.withColumn(raw, column(scored_tables.added_name(self.exported.card, names[1])))

    def _raw_column(self, dataset: DataFrame) -> str:
        """Name the column of a classifier's raw scores. An earlier stage's column of the default name is kept."""
        name = self.getRawPredictionCol() if self.exported.card.outputs.choose_class else ""
        if name.casefold() not in map(str.casefold, dataset.columns):
            return name
        if self.isSet("rawPredictionCol"):
            raise UsageError(f"The table already has a column {name}. Drop it, or set another rawPredictionCol.")
        say(f"The table already has a column {name}, so this model's is called {PREFIX}{name}.")
        return PREFIX + name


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
        rows = dataset.drop(*filter(_TUNERS_COLUMN.fullmatch, dataset.columns))
        run = fit(self._given("model"), data=rows, run=str(folder), features=inputs, label=label, **options)
        model = Model()
        model.exported = run._exported
        model.run = run
        return self._copyValues(model)
