"""The metrics of a model that learns to predict a label."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkdl_sync.config import metric_names
from sparkdl_sync.dataset.loader import Weighted, labels_of
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Measurement, Metrics
from sparkdl_sync.tasks import metrics
from sparkdl_sync.tasks.measured import usual_metrics
from sparkdl_sync.tasks.outputs import IGNORED, main_output, math_of
from sparkdl_sync.tasks.spec import TaskSpec

# Of each row of a sample: its class, the predicted class, that one's probability and its weight; or a regression's
# first label, its prediction and its weight. The weight of an ignored row is 0.
SAMPLE = "sample"
# F1 is derived later. It stands here to be listed before the accuracy, which is high for a model that names no label.
_MEANS = ("f1", "top1", "top5", "mae", "mse")
_RANKINGS = {"auc": metrics.auc, "average_precision": metrics.average_precision}
_Means = dict[str, tuple[Tensor, Tensor | int]]


class LabelMetrics(Metrics):
    """Measures the built-in metrics that are `named`, and a user's own."""

    def __init__(self, spec: TaskSpec, device: torch.device, named: Sequence[str]) -> None:
        self._spec = spec
        self._outputs = outputs = spec.outputs
        self._math = math_of(outputs, device)
        own = spec.own.metrics if spec.own else {}
        self._whole_metrics = own if spec.whole_metrics else {}
        self._batch_metrics = {} if spec.whole_metrics else own
        self._built_in = [name for name in named if name not in own]
        self._rankings = [name for name in _RANKINGS if name in self._built_in and outputs.classes]

        self.means = [*(name for name in _MEANS if name in usual_metrics(spec)), *self._batch_metrics]
        self.count_shape = (3, len(outputs.classes) or outputs.position_classes or int(outputs.are_flags))
        self.sampled = [SAMPLE] if outputs.choose_class or outputs.are_numbers else []
        self.summaries = [*self._rankings, *self._whole_metrics]
        self.kept = ["weights"] if self.summaries else []
        self.kept += ["truth", "probabilities"] if self._rankings else []
        self.kept += ["outputs", "targets"] if self._whole_metrics else []

    def measure(self, outputs: Any, batch: Batch) -> Measurement:
        main = main_output(outputs)
        labels = labels_of(batch.targets)
        targets = self._math.targets(main, labels)
        truth = self._math.truth(labels, self._spec.loss_use.ignored_label)
        weights = batch.targets.weights if isinstance(batch.targets, Weighted) else main.new_ones(batch.size)
        counted = weights * (truth != IGNORED) if self._outputs.choose_class else weights
        means: _Means = {
            name: ((values.double() * counted).sum(), counted.double().sum())
            for name, values in self._math.measure(main, truth, self.means).items()
        }
        shown = self._math.balanced(main) if self._batch_metrics or self._whole_metrics else main
        for name, metric in self._batch_metrics.items():
            means[name] = (metric_value(metric, shown, targets).to(main.device) * batch.size, batch.size)

        predicted = self._math.predict(main)
        kept = {"outputs": shown, "targets": targets, "weights": weights, "truth": truth, "probabilities": predicted}
        counts = None
        if self._outputs.choose_class:
            chosen = self._math.scores(predicted).argmax(1)
            kept[SAMPLE] = torch.stack([truth, chosen, predicted.gather(1, chosen.unsqueeze(1)).squeeze(1), counted], 1)
            counts = metrics.count_classes(truth.clamp(min=0), chosen, counted, len(self._outputs.classes))
        elif self._outputs.are_positions:
            counts = self._count_positions(truth, predicted.long(), weights, means)
        elif self._outputs.are_flags:
            counts = metrics.count_flags(truth > 0.5, predicted > 0.5, weights)
            counts = counts if self._outputs.classes else counts.sum(1, keepdim=True)
            means.setdefault("f1", (counts.new_zeros(()), 1))
        elif self._outputs.are_numbers:
            kept[SAMPLE] = torch.stack([truth[:, 0], predicted[:, 0], weights], 1)
        return Measurement(means, counts, kept)

    def _count_positions(self, truth: Tensor, predicted: Tensor, weights: Tensor, means: _Means) -> Tensor | None:
        """Pool the positions of all rows, for the accuracy too."""
        counted = weights.double()[:, None] * (truth != IGNORED)
        means.setdefault("top1", ((counted * (predicted == truth)).sum(), counted.sum()))
        classes = self._outputs.position_classes
        flat = (truth.clamp(min=0).flatten(), predicted.flatten(), counted.flatten())
        return metrics.count_classes(*flat, classes) if classes else None

    def derive(self, means: Mapping[str, float], counts: Tensor) -> dict[str, float]:
        if self._outputs.are_positions and "miou" in self._built_in:
            return {"miou": metrics.ClassCounts(*counts.numpy()).mean_iou()}
        if set(self._built_in) & set(metric_names.OF_COUNTS):
            scores = metrics.ClassCounts(*counts.numpy()).scores(self._outputs.positive_index)
            return {name: scores[name] for name in self._built_in if name in scores}
        return {"rmse": math.sqrt(means["mse"])} if self._outputs.are_numbers and "rmse" in self._built_in else {}

    def summarise(self, kept: Mapping[str, Tensor]) -> dict[str, Tensor | float]:
        values: dict[str, Tensor | float] = {name: self._ranking(name, kept) for name in self._rankings}
        for name, metric in self._whole_metrics.items():
            # A user's metric takes no weights, and so does not see the rows that have none. It may change its copies.
            given = (kept["outputs"], kept["targets"])
            copies = [each[kept["weights"] > 0] if self._spec.has_weights else each.clone() for each in given]
            values[name] = metric_value(metric, *copies)
        return values

    def _ranking(self, name: str, kept: Mapping[str, Tensor]) -> float:
        truth, probabilities, weights = (kept[each].numpy() for each in ("truth", "probabilities", "weights"))
        if self._outputs.choose_class:
            weights = weights * (truth != IGNORED)
            truth = truth[:, None] == np.arange(len(self._outputs.classes))
        rows = weights > 0
        has_class = truth[rows] > 0.5
        return _RANKINGS[name](
            probabilities[rows], has_class, weights[rows].astype(float), self._outputs.positive_index
        )


def metric_value(metric: Callable[..., Any], outputs: Tensor, targets: Tensor) -> Tensor:
    """Call a user's metric on the CPU, as the driver's trial does: it may use numpy, or tensors of its own."""
    with full_precision("cpu"):
        return torch.as_tensor(metric(outputs.cpu(), targets.cpu())).double().mean()
