"""The objective of a model that learns to predict a label."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparkdl_sync.config import metric_names
from sparkdl_sync.dataset.loader import Weighted, labels_of
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Loss, Measurement, Metric, Objective
from sparkdl_sync.tasks import metrics
from sparkdl_sync.tasks.losses import Losses
from sparkdl_sync.tasks.outputs import IGNORED, Outputs, main_output
from sparkdl_sync.tasks.spec import TaskSpec

# What may be kept of each row of a split.
PREDICTIONS = "predictions"  # its class, the predicted class and that one's probability
FLAGS = "flags"  # for each label, 2 if the row has it, plus 1 if it is predicted
PAIRS = "pairs"  # a regression's first label, and its prediction
PROBABILITIES = "probabilities"
WEIGHTS = "weights"


class Supervised(Objective):
    """Measures the metrics of its kind of output, those of `built_in`, and a user's own. `best` names its goal."""

    def __init__(
        self,
        spec: TaskSpec,
        outputs: Outputs,
        losses: Losses,
        built_in: Sequence[str] = (),
        best: str | None = None,
    ) -> None:
        self._spec = spec
        self._outputs = outputs
        self._losses = losses
        own = spec.own.metrics if spec.own else {}
        self._built_in = [name for name in built_in if name in metric_names.OF_CLASSES and name not in own]
        self._whole_metrics = own if spec.whole_metrics else {}
        self._batch_metrics = {} if spec.whole_metrics else own

        self.weighs_rows = losses.weighs_rows or spec.has_weights
        self.means = list(dict.fromkeys(["loss", *(metric.name for metric in outputs.metrics), *self._batch_metrics]))
        self.summaries = [*self._built_in, *self._whole_metrics]
        self.goal = [outputs.metrics[0], Metric("loss")] if outputs.has_classes else [Metric("loss")]
        if best:
            self.goal = [Metric(best, metric_names.higher_is_better(best))]
        wanted = {
            PREDICTIONS: outputs.has_classes,
            FLAGS: spec.output_kind == "labels" and bool(spec.classes),
            PAIRS: spec.output_kind == "regression",
            PROBABILITIES: "auc" in self._built_in,
            WEIGHTS: spec.has_weights,
            "outputs": bool(self._whole_metrics),
            "targets": bool(self._whole_metrics),
        }
        self.kept = [name for name, is_wanted in wanted.items() if is_wanted]

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        return self._losses.training(outputs, batch.targets)

    def measure(self, outputs: Any, batch: Batch) -> Measurement:
        total, divisor, _ = self._losses.evaluation(outputs, batch.targets)
        main = main_output(outputs)
        targets = self._outputs.targets(main, labels_of(batch.targets))
        labels = self._outputs.class_of(labels_of(batch.targets))
        weights = batch.targets.weights if isinstance(batch.targets, Weighted) else main.new_ones(batch.size)
        if self._losses.ignored_label is not None and self._spec.output_kind in ("classes", "binary", "positions"):
            labels = labels.masked_fill(labels == self._losses.ignored_label, IGNORED)
        counted = weights * (labels != IGNORED) if self._outputs.has_classes else weights

        of_rows = self._outputs.measure(main, labels)
        means: dict[str, tuple[Tensor, Tensor | int]] = {
            name: ((values.double() * counted).sum(), counted.double().sum()) for name, values in of_rows.items()
        }
        means["loss"] = (total, batch.size if divisor is None else divisor)
        for name, metric in self._batch_metrics.items():
            means[name] = (metric_value(metric, main, targets).to(main.device) * batch.size, batch.size)
        kept = {"outputs": main, "targets": targets, WEIGHTS: weights} | self._compared(main, labels)
        return Measurement(means, {name: kept[name] for name in self.kept})

    def _compared(self, main: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Put each row's prediction beside its label."""
        predicted = self._outputs.predict(main)
        compared = {PROBABILITIES: predicted}
        if PREDICTIONS in self.kept:
            best = predicted.max(1)
            compared[PREDICTIONS] = torch.stack([labels, best.indices, best.values], 1)
        elif FLAGS in self.kept:
            compared[FLAGS] = 2 * (labels.reshape(predicted.shape) > 0.5) + (predicted > 0.5)
        elif PAIRS in self.kept:
            compared[PAIRS] = torch.stack([labels.reshape(len(labels), -1)[:, 0], predicted[:, 0]], 1)
        return compared

    def derive(self, means: Mapping[str, float]) -> dict[str, float]:
        is_regression = self._spec.output_kind == "regression"
        return {"rmse": math.sqrt(means["mse"])} if is_regression and "rmse" not in means else {}

    def summarise(self, kept: Mapping[str, Tensor]) -> dict[str, Tensor | float]:
        values: dict[str, Tensor | float] = {}
        if self._built_in:
            values |= Comparison(kept, len(self._spec.classes)).scores()
        for name, metric in self._whole_metrics.items():
            # A user's metric takes no weights, and so does not see the rows that have none. It may change its copies.
            given = (kept["outputs"], kept["targets"])
            copies = [each[kept[WEIGHTS] > 0] if WEIGHTS in kept else each.clone() for each in given]
            values[name] = metric_value(metric, *copies)
        return values


class Comparison:
    """The classes of a split's rows beside the predicted ones, from what was kept. Ignored rows are left out."""

    def __init__(self, kept: Mapping[str, Tensor], classes: int) -> None:
        self._classes = classes
        self._is_flags = FLAGS in kept
        self.is_binary = classes == 2 and not self._is_flags
        compared = kept[FLAGS if self._is_flags else PREDICTIONS].cpu().numpy()
        weights = kept[WEIGHTS].cpu().numpy().reshape(-1) if WEIGHTS in kept else np.ones(len(compared))
        self.rows = np.flatnonzero((weights > 0) & (compared[:, 0] != IGNORED))
        self.weights = weights[self.rows].astype(float)
        compared = compared[self.rows]
        self.labels: NDArray[Any]
        self.predictions: NDArray[Any]
        if self._is_flags:
            self.labels = compared >= 2
            self.predictions = compared % 2 == 1
        else:
            self.labels = compared[:, 0].astype(int)
            self.predictions = compared[:, 1].astype(int)
            self.confidences = compared[:, 2].astype(float)
        self._probabilities = kept[PROBABILITIES].cpu().numpy()[self.rows] if PROBABILITIES in kept else None

    def counts(self) -> metrics.ClassCounts:
        """Count the rows by class."""
        if self._is_flags:
            return metrics.ClassCounts.of_flags(self.labels, self.predictions, self.weights)
        return metrics.ClassCounts.of_classes(self.labels, self.predictions, self.weights, self._classes)

    def scores(self) -> dict[str, float]:
        """Compute the built-in metrics, and AUC among them if the probabilities were kept."""
        scores = self.counts().scores(is_binary=self.is_binary)
        if self._probabilities is not None:
            has_class = self.labels if self._is_flags else self.labels[:, None] == np.arange(self._classes)
            scores["auc"] = metrics.auc(self._probabilities, has_class, self.weights, is_binary=self.is_binary)
        return scores


def metric_value(metric: Callable[..., Any], outputs: Tensor, targets: Tensor) -> Tensor:
    """Call a user's metric on the CPU, as the driver's trial does: it may use numpy, or tensors of its own."""
    with full_precision("cpu"):
        return torch.as_tensor(metric(outputs.cpu(), targets.cpu())).double().mean()
