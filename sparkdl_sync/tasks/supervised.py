"""The objective of a model that learns to predict a label."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkdl_sync.data.dataset.reader import Rows
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Loss, Measurement, Metric, Objective
from sparkdl_sync.tasks.outputs import IGNORED, Outputs, main_output

# What is kept of each row where there are classes: its label, the predicted class and that one's probability.
PREDICTIONS = "predictions"
ReadLabels = Callable[[list[Any]], Tensor]
# It takes all that a model returned, and the labels.
LossFunction = Callable[[Any, Tensor], Loss]


def class_numbers(label_map: Sequence[int]) -> ReadLabels:
    """Read labels that are stored as numbers of a dataset's classes. `label_map` gives the model's for each."""
    return lambda stored: torch.tensor([label_map[label] for label in stored])


def table_labels(*, are_classes: bool) -> ReadLabels:
    """Read a table's labels, which are stored as the bytes of float64 arrays."""

    def read(stored: list[bytes]) -> Tensor:
        values = torch.from_numpy(np.frombuffer(bytearray().join(stored), np.float64).reshape(len(stored), -1))
        return values[:, 0].long() if are_classes else values.float()

    return read


def balancing_weights(class_rows: Sequence[int], device: torch.device) -> Tensor:
    """Weigh the classes so that each counts the same in all, and the mean weight of a row is 1."""
    rows = torch.tensor(class_rows, dtype=torch.float32, device=device)
    return rows.sum() / (rows > 0).sum() / rows.clamp(min=1)


def usual_loss(outputs: Outputs, class_weights: Tensor | None = None) -> LossFunction:
    """Give the loss that goes with a kind of output."""
    return lambda returned, labels: Loss(outputs.summed_loss(main_output(returned), labels, class_weights))


@dataclass(frozen=True)
class Losses:
    """Class weights and label smoothing change the loss in training only."""

    training: LossFunction
    evaluation: LossFunction
    weighs_rows: bool = False
    ignored_label: int | None = None


class Supervised(Objective):
    """`own_metrics` are computed over the whole split, or with `by_batch` averaged over its batches."""

    columns = ("label",)

    def __init__(
        self,
        outputs: Outputs,
        read_labels: ReadLabels,
        losses: Losses,
        own_metrics: Mapping[str, Callable[..., Any]] | None = None,
        *,
        by_batch: bool = False,
    ) -> None:
        self._outputs = outputs
        self._read_labels = read_labels
        self._losses = losses
        self._own_metrics = own_metrics or {}
        self._batch_metrics = self._own_metrics if by_batch else {}
        self.weighs_rows = losses.weighs_rows
        self.means = list(dict.fromkeys(["loss", *(metric.name for metric in outputs.metrics), *self._batch_metrics]))
        self.summaries = [] if by_batch else list(self._own_metrics)
        self.goal = [outputs.metrics[0], Metric("loss")] if outputs.has_classes else [Metric("loss")]
        self.kept = [PREDICTIONS] if outputs.has_classes else []
        if self.summaries:
            self.kept += ["outputs", "targets"]

    def targets(self, rows: Rows) -> Tensor:
        return self._read_labels(rows["label"])

    def loss(self, outputs: Any, batch: Batch) -> Loss:
        return self._losses.training(outputs, batch.targets)

    def measure(self, outputs: Any, batch: Batch) -> Measurement:
        labels = batch.targets
        total, weight = self._losses.evaluation(outputs, labels)
        main = main_output(outputs)
        targets = self._outputs.targets(main, labels)
        kept = {"outputs": main, "targets": targets} if self.summaries else {}
        if self._outputs.has_classes:
            if self._losses.ignored_label is not None:
                labels = labels.masked_fill(labels == self._losses.ignored_label, IGNORED)
            best = self._outputs.predict(main).max(1)
            kept[PREDICTIONS] = torch.stack([labels, best.indices, best.values], 1)
        means = self._outputs.measure(main, labels) | {"loss": (total, batch.size if weight is None else weight)}
        for name, metric in self._batch_metrics.items():
            means[name] = (metric_value(metric, main, targets).to(main.device) * batch.size, batch.size)
        return Measurement(means, kept)

    def summarise(self, kept: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # Each metric gets copies, which it may change.
        return {
            name: metric_value(metric, kept["outputs"].clone(), kept["targets"].clone())
            for name, metric in self._own_metrics.items()
        }


def metric_value(metric: Callable[..., Any], outputs: Tensor, targets: Tensor) -> Tensor:
    """Call a user's metric on the CPU, as the driver's trial does: it may use numpy, or tensors of its own."""
    with full_precision("cpu"):
        return torch.as_tensor(metric(outputs.cpu(), targets.cpu())).double().mean()
