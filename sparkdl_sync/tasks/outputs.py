"""What a model's outputs mean: scores of classes, one score of two classes, or numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Metric
from sparkdl_sync.errors import UsageError
from sparkdl_sync.tasks.spec import OutputKind

# In a measurement, this is the label of a row that the loss ignores.
IGNORED = -1
# For each metric, a sum over some rows and what that is divided by.
Means = dict[str, tuple[Tensor, Tensor | int]]


def main_output(returned: Any) -> Tensor:
    """Give, in float32, the tensor that predictions come from: the one called `logits`, or else the first."""
    main = getattr(returned, "logits", returned)
    if isinstance(main, Mapping):
        main = main["logits"] if "logits" in main else list(main.values())
    if isinstance(main, (tuple, list)) and main:
        main = main[0]
    if not isinstance(main, Tensor):
        raise UsageError(
            f"The model returned a {type(returned).__name__}. Return a tensor with a row for each input, "
            "or a tuple or dict that starts with one."
        )
    return main.float()


class Outputs(ABC):
    """One kind of output, with its usual loss, its predictions and its metrics."""

    metrics: Sequence[Metric]
    has_classes = True

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Give labels as a loss takes them. Numbers get the outputs' shape, so that nothing is broadcast by mistake."""
        return labels.float().reshape(outputs.shape)

    @abstractmethod
    def summed_loss(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """Sum the usual loss over the rows."""

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor:
        """Give, for each row, the probability of each class or the predicted numbers."""

    @abstractmethod
    def measure(self, outputs: Tensor, labels: Tensor) -> Means:
        """Sum each of the `metrics` over the rows."""


class Classes(Outputs):
    """One logit for each class."""

    def __init__(self, *, with_top5: bool = False, label_smoothing: float = 0) -> None:
        self._tops = {"top1": 1, "top5": 5} if with_top5 else {"top1": 1}
        self._label_smoothing = label_smoothing
        self.metrics = [Metric(name, higher_is_better=True) for name in self._tops]

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return labels

    def summed_loss(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        smoothing = self._label_smoothing
        return functional.cross_entropy(outputs, labels, class_weights, reduction="sum", label_smoothing=smoothing)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def measure(self, outputs: Tensor, labels: Tensor) -> Means:
        counted = (labels != IGNORED).sum()
        return {name: (_hits(outputs, labels, top), counted) for name, top in self._tops.items()}


class Binary(Outputs):
    """One logit, or one probability, of the second of two classes."""

    metrics = (Metric("top1", higher_is_better=True),)

    def __init__(self, *, are_probabilities: bool) -> None:
        self._are_probabilities = are_probabilities

    def summed_loss(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        weights = None if class_weights is None else class_weights[labels].reshape(outputs.shape)
        targets = self.targets(outputs, labels)
        if not self._are_probabilities:
            return functional.binary_cross_entropy_with_logits(outputs, targets, weights, reduction="sum")
        with full_precision(outputs.device.type):  # CUDA's autocast refuses this loss.
            return functional.binary_cross_entropy(outputs, targets, weights, reduction="sum")

    def predict(self, outputs: Tensor) -> Tensor:
        positive = (outputs if self._are_probabilities else outputs.sigmoid()).reshape(-1, 1)
        return torch.cat([1 - positive, positive], 1)

    def measure(self, outputs: Tensor, labels: Tensor) -> Means:
        return {"top1": (_hits(self.predict(outputs), labels, 1), (labels != IGNORED).sum())}


class Numbers(Outputs):
    """A regression's values."""

    metrics = (Metric("mae"), Metric("mse"))
    has_classes = False

    def summed_loss(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return functional.mse_loss(outputs, self.targets(outputs, labels)) * len(outputs)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(len(outputs), -1)

    def measure(self, outputs: Tensor, labels: Tensor) -> Means:
        errors = (outputs - self.targets(outputs, labels)).double()
        rows = len(outputs)
        return {"mae": (errors.abs().mean() * rows, rows), "mse": (errors.square().mean() * rows, rows)}


def outputs_of(kind: OutputKind, *, are_probabilities: bool = False, with_top5: bool = False) -> Outputs:
    """Give the kind of output that a model card or a trial names."""
    if kind == "classes":
        return Classes(with_top5=with_top5)
    return Binary(are_probabilities=are_probabilities) if kind == "binary" else Numbers()


def _hits(scores: Tensor, labels: Tensor, top: int) -> Tensor:
    """Count the rows whose label is among their highest scores. Of equal scores, argmax always takes the first."""
    highest = scores.argmax(1, keepdim=True) if top == 1 else scores.topk(min(top, scores.shape[1])).indices
    return (highest == labels.unsqueeze(1)).sum()
