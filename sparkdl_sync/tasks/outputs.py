"""The arithmetic of each kind of `Outputs`: scores of classes, of several labels at once, or numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.outputs import OutputKind, Outputs

# In a measurement, this is the label of a row that the loss ignores.
IGNORED = -1
_NOT_A_CLASS = -100  # torch's own default for ignore_index
_BOUNDED = ("probabilities", "log_probabilities")
_LEAST_PROBABILITY = 1e-30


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


def in_own_type(labels: Tensor, outputs: Outputs) -> Tensor:
    """Give labels as a user's code gets them. Whole numbers, and those that have a scale, have travelled as float64."""
    if labels.dtype != torch.float64:
        return labels
    return labels.float() if outputs.means else labels.long()


@dataclass
class OutputMath(ABC):
    """The usual loss, the predictions and the metrics of one kind of output."""

    outputs: Outputs
    device: torch.device | None = None
    # These two are for training, and only some kinds take them.
    class_weights: Tensor | None = None
    label_smoothing: float = 0

    def __post_init__(self) -> None:
        thresholds = self.outputs.thresholds
        self._thresholds = torch.tensor(thresholds, device=self.device) if thresholds else None
        # With class weights, a loss would draw the outputs towards the probabilities of equally common classes.
        self._shifts = (
            -self._thresholds.log() if self._thresholds is not None and self.class_weights is not None else None
        )

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Give labels as a loss takes them. Numbers get the outputs' shape, so that nothing is broadcast by mistake."""
        return labels.float().reshape(outputs.shape)

    def truth(self, labels: Tensor, ignored: int | None = None) -> Tensor:
        """Give labels as metrics take them: each row's class, or its numbers in one flat row."""
        return _flat(labels)

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor, reduction: str = "none") -> Tensor:
        """Give the terms of the usual loss."""

    def row_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return _flat(self.losses(outputs, labels)).mean(1)

    def summed_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.row_losses(outputs, labels).sum()

    def predict(self, outputs: Tensor) -> Tensor:
        """Give, for each row, the probability of each class or the predicted numbers."""
        return _flat(outputs)

    def scores(self, probabilities: Tensor) -> Tensor:
        """Give the values of which the highest is that of a row's predicted class."""
        return probabilities if self._thresholds is None else probabilities / self._thresholds

    def balanced(self, outputs: Tensor) -> Tensor:
        """Divide the thresholds out, in the outputs' own form, so that the likeliest class is the predicted one."""
        if self._thresholds is None:
            return outputs
        logits = self.scores(self.predict(outputs).clamp(min=_LEAST_PROBABILITY)).log()
        values = logits.log_softmax(1)
        if self.outputs.kind == "binary":
            values = (values[:, 1] if self.outputs.form in _BOUNDED else logits.diff()).reshape(outputs.shape)
        return values.exp() if self.outputs.form == "probabilities" else values

    def measure(self, outputs: Tensor, truth: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        """Give each row's value of the metrics that are means. It may leave out those that are not named."""
        return {}


class Classes(OutputMath):
    """One output for each class. Log-probabilities serve as logits."""

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return _indices(labels)

    def truth(self, labels: Tensor, ignored: int | None = None) -> Tensor:
        return _marked(_indices(labels), ignored)

    def losses(self, outputs: Tensor, labels: Tensor, reduction: str = "none") -> Tensor:
        targets = self.targets(outputs, labels)
        logits = _logits_of_classes(outputs, self.outputs)
        return functional.cross_entropy(
            logits if self._shifts is None else logits + self._shifts,
            targets,
            self.class_weights,
            reduction=reduction,
            label_smoothing=self.label_smoothing,
        )

    def summed_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.losses(outputs, labels, "sum")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs if self.outputs.form == "probabilities" else outputs.softmax(1)

    def measure(self, outputs: Tensor, truth: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        scores = outputs if self._thresholds is None else self.scores(self.predict(outputs))
        return {f"top{top}": _hits(scores, truth, top) for top in (1, 5) if f"top{top}" in names}


class Distribution(Classes):
    """One output for each class, where the label is one-hot or gives each class a probability."""

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return _flat(labels).float()

    def truth(self, labels: Tensor, ignored: int | None = None) -> Tensor:
        return _flat(labels).argmax(1)


class Labels(OutputMath):
    """One output for each label that a row may have. Its `top1` is the share of right flags."""

    def losses(self, outputs: Tensor, labels: Tensor, reduction: str = "none") -> Tensor:
        targets = self.targets(outputs, labels)
        weights = None if self.class_weights is None else self.class_weights[targets.long()]
        if self._shifts is not None:
            logits = _logits_of_flags(outputs, self.outputs) + self._shifts.diff()
            return functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction=reduction)
        if self.outputs.form not in _BOUNDED:
            return functional.binary_cross_entropy_with_logits(outputs, targets, weights, reduction=reduction)
        with full_precision(outputs.device.type):  # CUDA's autocast refuses this loss.
            probabilities = _probabilities(outputs, self.outputs)
            return functional.binary_cross_entropy(probabilities, targets, weights, reduction=reduction)

    def predict(self, outputs: Tensor) -> Tensor:
        return _flat(_probabilities(outputs, self.outputs))

    def measure(self, outputs: Tensor, truth: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        return {"top1": ((self.predict(outputs) > 0.5) == (truth > 0.5)).double().mean(1)}


class Binary(Labels):
    """One output, for the second of two classes."""

    def truth(self, labels: Tensor, ignored: int | None = None) -> Tensor:
        return _marked(_indices(labels), ignored)

    def summed_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.losses(outputs, labels, "sum")

    def predict(self, outputs: Tensor) -> Tensor:
        positive = super().predict(outputs)
        return torch.cat([1 - positive, positive], 1)

    def measure(self, outputs: Tensor, truth: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        return {"top1": _hits(self.scores(self.predict(outputs)), truth, 1)}


class Positions(OutputMath):
    """Outputs of N x classes x ..., for a class at each pixel or step. A single channel is for the second of two."""

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if labels.numel() == outputs.numel():
            return labels if self.outputs.keeps_masks else super().targets(outputs, labels)
        return labels.long().reshape(len(outputs), *outputs.shape[2:])

    def truth(self, labels: Tensor, ignored: int | None = None) -> Tensor:
        return _marked(_marked(_flat(labels).long(), self.outputs.ignored), ignored)

    def losses(self, outputs: Tensor, labels: Tensor, reduction: str = "none") -> Tensor:
        logits = self._logits(outputs)
        ignored = _NOT_A_CLASS if self.outputs.ignored is None else self.outputs.ignored
        return functional.cross_entropy(logits, self.targets(logits, labels), ignore_index=ignored, reduction=reduction)

    def predict(self, outputs: Tensor) -> Tensor:
        return self._logits(outputs).argmax(1).flatten(1).float()

    def _logits(self, outputs: Tensor) -> Tensor:
        if not self.outputs.has_one_channel:
            return _logits_of_classes(outputs, self.outputs)
        second = _logits_of_flags(outputs, self.outputs).reshape(outputs.shape[0], 1, -1)
        return torch.cat([torch.zeros_like(second), second], 1)


@dataclass
class Numbers(OutputMath):
    """A regression's values. If they have a scale, the model gives them in its units. Logits predict a fraction."""

    def __post_init__(self) -> None:
        super().__post_init__()
        scale = (self.outputs.means, self.outputs.deviations)
        self._scale = [torch.tensor(each, dtype=torch.float64, device=self.device) for each in scale if each]

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self._scale:
            means, deviations = self._scale
            labels = (_flat(labels) - means) / deviations
        return super().targets(outputs, labels)

    def truth(self, labels: Tensor, ignored: int | None = None) -> Tensor:
        return _flat(labels if self._scale else labels.float())

    def losses(self, outputs: Tensor, labels: Tensor, reduction: str = "none") -> Tensor:
        return (outputs - self.targets(outputs, labels)).square()

    def summed_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.mse_loss(outputs, self.targets(outputs, labels)) * len(outputs)

    def predict(self, outputs: Tensor) -> Tensor:
        if not self._scale:
            return _flat(outputs.sigmoid() if self.outputs.form == "logits" else outputs)
        means, deviations = self._scale
        return _flat(outputs) * deviations + means

    def measure(self, outputs: Tensor, truth: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        errors = (self.predict(outputs) - truth).double()
        return {"mae": errors.abs().mean(1), "mse": errors.square().mean(1)}


class Quantiles(Numbers):
    """A regression with the pinball loss."""

    def losses(self, outputs: Tensor, labels: Tensor, reduction: str = "none") -> Tensor:
        assert self.outputs.quantile is not None
        errors = self.targets(outputs, labels) - outputs
        return self.outputs.quantile * errors + (-errors).relu()

    summed_loss = OutputMath.summed_loss


class Amounts(Numbers):
    """A regression on counts or amounts, whose loss is the Tweedie deviance of the label over its mean."""

    def losses(self, outputs: Tensor, labels: Tensor, reduction: str = "none") -> Tensor:
        amounts = (_flat(labels) / self._scale[0]).float().reshape(outputs.shape)
        power = self.outputs.power or 1
        if power == 1:
            return 2 * (amounts.xlogy(amounts) - amounts * outputs - amounts + outputs.exp())
        of_label = amounts ** (2 - power) / ((1 - power) * (2 - power))
        of_both = amounts * ((1 - power) * outputs).exp() / (1 - power)
        deviances: Tensor = 2 * (of_label - of_both + ((2 - power) * outputs).exp() / (2 - power))
        return deviances

    summed_loss = OutputMath.summed_loss

    def predict(self, outputs: Tensor) -> Tensor:
        return _flat(outputs).exp() * self._scale[0]


class Unexplained(OutputMath):
    """Outputs that only a user's own loss can compare with the label, such as a mean and a variance."""

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return in_own_type(labels, self.outputs)

    def losses(self, outputs: Tensor, labels: Tensor, reduction: str = "none") -> Tensor:
        raise UsageError("Only your own loss can measure this model. Call evaluate on the run that fit returns.")


_MATH: dict[OutputKind, type[OutputMath]] = {
    "classes": Classes,
    "distribution": Distribution,
    "binary": Binary,
    "labels": Labels,
    "positions": Positions,
    "regression": Numbers,
    "unexplained": Unexplained,
}


def math_of(outputs: Outputs, device: torch.device | None = None) -> OutputMath:
    if outputs.power or outputs.quantile:
        return (Amounts if outputs.power else Quantiles)(outputs, device)
    return _MATH[outputs.kind](outputs, device)


def _logits_of_classes(values: Tensor, outputs: Outputs) -> Tensor:
    return values.clamp(min=_LEAST_PROBABILITY).log() if outputs.form == "probabilities" else values


def _logits_of_flags(values: Tensor, outputs: Outputs) -> Tensor:
    return _probabilities(values, outputs).logit(1e-7) if outputs.form in _BOUNDED else values


def _probabilities(values: Tensor, outputs: Outputs) -> Tensor:
    """Give the probability that each output stands for by itself."""
    if outputs.form not in _BOUNDED:
        return values.sigmoid()
    return values if outputs.form == "probabilities" else values.exp()


def _flat(values: Tensor) -> Tensor:
    """It is traced for ONNX, where `len` would fix the number of rows."""
    return values.reshape(values.shape[0], -1)


def _indices(labels: Tensor) -> Tensor:
    return labels.flatten().long() if labels.is_floating_point() else labels


def _marked(indices: Tensor, ignored: int | None) -> Tensor:
    return indices if ignored is None else indices.masked_fill(indices == ignored, IGNORED)


def _hits(scores: Tensor, labels: Tensor, top: int) -> Tensor:
    """Tell which rows' labels are among their highest scores. Of equal scores, argmax always takes the first."""
    highest = scores.argmax(1, keepdim=True) if top == 1 else scores.topk(min(top, scores.shape[1])).indices
    return (highest == labels.unsqueeze(1)).sum(1)
