"""What a model's outputs mean: scores of classes, of several labels at once, or numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Metric
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.model_card import OutputKind

# In a measurement, this is the label of a row that the loss ignores.
IGNORED = -1
_TOP1 = Metric("top1", higher_is_better=True)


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


def in_own_type(labels: Tensor) -> Tensor:
    """Give labels as a user's code gets them. Whole numbers have travelled as float64."""
    return labels.long() if labels.dtype == torch.float64 else labels


class Outputs(ABC):
    """One kind of output, with its usual loss, its predictions and its metrics."""

    metrics: Sequence[Metric] = (_TOP1,)
    has_classes = True  # whether each row is of one class

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Give labels as a loss takes them. Numbers get the outputs' shape, so that nothing is broadcast by mistake."""
        return labels.float().reshape(outputs.shape)

    def class_of(self, labels: Tensor) -> Tensor:
        """Give each row's class, where rows have one."""
        return labels.flatten().long() if self.has_classes and labels.is_floating_point() else labels

    @abstractmethod
    def row_losses(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """Give each row's usual loss."""

    def summed_loss(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """Sum the usual loss over the rows."""
        return self.row_losses(outputs, labels, class_weights).sum()

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor:
        """Give, for each row, the probability of each class or the predicted numbers.

        It is traced for ONNX, where `len` would fix the number of rows.
        """

    @abstractmethod
    def measure(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Give each row's value of each of the `metrics`."""


class Classes(Outputs):
    """One logit for each class."""

    def __init__(self, *, with_top5: bool = False, label_smoothing: float = 0) -> None:
        self._tops = {"top1": 1, "top5": 5} if with_top5 else {"top1": 1}
        self._label_smoothing = label_smoothing
        self.metrics = [Metric(name, higher_is_better=True) for name in self._tops]

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.class_of(labels)

    def row_losses(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return self._loss(outputs, labels, class_weights, "none")

    def summed_loss(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return self._loss(outputs, labels, class_weights, "sum")

    def _loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None, reduction: str) -> Tensor:
        smoothing = self._label_smoothing
        targets = self.targets(outputs, labels)
        return functional.cross_entropy(outputs, targets, weights, reduction=reduction, label_smoothing=smoothing)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def measure(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {name: _hits(outputs, labels, top) for name, top in self._tops.items()}


class Distribution(Classes):
    """One logit for each class, where the label is one-hot or gives each class a probability."""

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return labels.float().flatten(1)

    def class_of(self, labels: Tensor) -> Tensor:
        return labels.flatten(1).argmax(1)


class Labels(Outputs):
    """A logit, or a probability, for each label that a row may have. Its `top1` is the share of right flags."""

    has_classes = False

    def __init__(self, *, are_probabilities: bool) -> None:
        self._are_probabilities = are_probabilities

    def row_losses(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return _row_means(self._loss(outputs, labels, None, "none"))

    def _loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None, reduction: str) -> Tensor:
        targets = self.targets(outputs, labels)
        if not self._are_probabilities:
            return functional.binary_cross_entropy_with_logits(outputs, targets, weights, reduction=reduction)
        with full_precision(outputs.device.type):  # CUDA's autocast refuses this loss.
            return functional.binary_cross_entropy(outputs, targets, weights, reduction=reduction)

    def predict(self, outputs: Tensor) -> Tensor:
        return (outputs if self._are_probabilities else outputs.sigmoid()).reshape(outputs.shape[0], -1)

    def measure(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"top1": ((self.predict(outputs) > 0.5) == (labels.reshape(len(labels), -1) > 0.5)).double().mean(1)}


class Binary(Labels):
    """One logit, or one probability, of the second of two classes."""

    has_classes = True

    def row_losses(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return _row_means(self._loss(outputs, labels, _weights_of_rows(class_weights, labels, outputs), "none"))

    def summed_loss(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return self._loss(outputs, labels, _weights_of_rows(class_weights, labels, outputs), "sum")

    def predict(self, outputs: Tensor) -> Tensor:
        positive = super().predict(outputs)
        return torch.cat([1 - positive, positive], 1)

    def measure(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"top1": _hits(self.predict(outputs), labels, 1)}


class Positions(Outputs):
    """Logits of N x classes x ..., for a class at each pixel or each step of a sequence."""

    has_classes = False

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return labels.long().reshape(len(outputs), *outputs.shape[2:])

    def row_losses(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return _row_means(functional.cross_entropy(outputs, self.targets(outputs, labels), reduction="none"))

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1).flatten(1).float()

    def measure(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        flat = labels.reshape(len(labels), -1)
        return {"top1": (self.predict(outputs) == flat).sum(1).double() / (flat != IGNORED).sum(1).clamp(min=1)}


class Numbers(Outputs):
    """A regression's values. If the label has means and deviations, the model gives it in those units."""

    metrics = (Metric("mae"), Metric("mse"))
    has_classes = False

    def __init__(self, label: Column | None = None, device: torch.device | None = None) -> None:
        self._scale = None
        if isinstance(label, NumberLabel) and label.means and label.deviations:
            self._scale = [torch.tensor(x, dtype=torch.float64, device=device) for x in (label.means, label.deviations)]

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self._scale:
            means, deviations = self._scale
            labels = (labels.reshape(len(labels), -1) - means) / deviations
        return super().targets(outputs, labels)

    def row_losses(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return _row_means((outputs - self.targets(outputs, labels)).square())

    def summed_loss(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return functional.mse_loss(outputs, self.targets(outputs, labels)) * len(outputs)

    def predict(self, outputs: Tensor) -> Tensor:
        flat = outputs.reshape(outputs.shape[0], -1)
        if not self._scale:
            return flat
        means, deviations = self._scale
        return flat * deviations + means

    def measure(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        values = labels if self._scale else labels.float()
        errors = (self.predict(outputs) - values.reshape(len(labels), -1)).double()
        return {"mae": errors.abs().mean(1), "mse": errors.square().mean(1)}


class Unexplained(Outputs):
    """Outputs that only a user's own loss can compare with the label, such as a mean and a variance."""

    metrics = ()
    has_classes = False

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return in_own_type(labels)

    def row_losses(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        raise UsageError("Only your own loss can measure this model. Call evaluate on the run that fit returns.")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(outputs.shape[0], -1)

    def measure(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {}


def outputs_of(
    kind: OutputKind,
    *,
    are_probabilities: bool = False,
    with_top5: bool = False,
    label_smoothing: float = 0,
    label: Column | None = None,
    device: torch.device | None = None,
) -> Outputs:
    """Give the kind of output that a model card or a trial names."""
    match kind:
        case "classes":
            return Classes(with_top5=with_top5, label_smoothing=label_smoothing)
        case "distribution":
            return Distribution(label_smoothing=label_smoothing)
        case "binary":
            return Binary(are_probabilities=are_probabilities)
        case "labels":
            return Labels(are_probabilities=are_probabilities)
        case "positions":
            return Positions()
        case "regression":
            return Numbers(label, device)
        case "unexplained":
            return Unexplained()


def _hits(scores: Tensor, labels: Tensor, top: int) -> Tensor:
    """Tell which rows' labels are among their highest scores. Of equal scores, argmax always takes the first."""
    highest = scores.argmax(1, keepdim=True) if top == 1 else scores.topk(min(top, scores.shape[1])).indices
    return (highest == labels.unsqueeze(1)).sum(1)


def _row_means(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).mean(1)


def _weights_of_rows(class_weights: Tensor | None, labels: Tensor, outputs: Tensor) -> Tensor | None:
    return None if class_weights is None else class_weights[labels.long()].reshape(outputs.shape)
