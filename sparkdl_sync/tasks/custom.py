"""A user's own model, on images or on rows of numbers, for classes or for regression."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.errors import UsageError
from sparkdl_sync.tasks import optimizers
from sparkdl_sync.tasks.classification import ImageClassification
from sparkdl_sync.tasks.inputs import full_precision
from sparkdl_sync.tasks.subject import Subject
from sparkdl_sync.tasks.task import Batch

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
# These take probabilities, where the others take logits.
_PROBABILITY_LOSSES = ("BCELoss", "binary_cross_entropy")


def task_for(
    config: RunConfig, subject: Subject, device: torch.device, label_map: Sequence[int] = ()
) -> ImageClassification:
    return (CustomTask if subject.parts else ImageClassification)(config, subject, device, label_map)


def name_of(thing: object) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


class CustomTask(ImageClassification):
    may_skip_parameters = True
    is_static = False

    def __init__(
        self, config: RunConfig, subject: Subject, device: torch.device, label_map: Sequence[int] = ()
    ) -> None:
        super().__init__(config, subject, device, label_map)
        assert subject.parts is not None
        self._parts, self.head = subject.parts, ""
        self._loss = subject.parts.loss.to(device) if isinstance(subject.parts.loss, nn.Module) else subject.parts.loss
        usual = ["mae", "mse"] if self._parts.kind == "regression" else ["top1"]
        self.metrics = list(dict.fromkeys(["loss", *usual, *self._parts.metrics]))

    def build_model(self) -> nn.Module:
        return copy.deepcopy(self._parts.model)

    def build_optimizer(self, model: nn.Module) -> Any:
        if self._parts.optimizer is None:
            return optimizers.build(model, self.config)
        optimizer = self._parts.optimizer(model.parameters())
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        return optimizer

    def labels(self, stored: list[Any]) -> Tensor:
        if self.subject.table is None:
            return super().labels(stored)
        values = torch.from_numpy(np.frombuffer(bytearray().join(stored), np.float64).reshape(len(stored), -1))
        return values.float() if self._parts.kind == "regression" else values[:, 0].long()

    def forward(self, model: nn.Module, inputs: Tensor) -> Tensor:
        if len(inputs) == 1:
            # An epoch can end on one row, which has no variance.
            for module in model.modules():
                if isinstance(module, _BATCH_NORMS):
                    module.eval()
        result = model(inputs)
        result = getattr(result, "logits", result)
        if not isinstance(result, Tensor):
            raise UsageError(
                f"The model returned a {type(result).__name__}. Return one tensor, with a row for each input."
            )
        return result.float()

    def probabilities(self, outputs: Tensor) -> Tensor | None:
        if self._parts.kind != "binary":
            return outputs.softmax(1) if self._parts.kind == "classes" else None
        positive = (
            outputs.reshape(-1, 1) if name_of(self._loss) in _PROBABILITY_LOSSES else outputs.reshape(-1, 1).sigmoid()
        )
        return torch.cat([1 - positive, positive], 1)

    def _training_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self._loss is None and self._parts.kind == "classes":
            return super()._training_loss(outputs, labels)
        if self.config.label_smoothing:
            raise UsageError("label_smoothing is for the default loss over several outputs. Smooth in your own loss.")
        return self._summed_loss(outputs, labels, self._weights)

    def measure(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | None]:
        outputs = self.outputs(model, batch)
        targets, probabilities, rows = self._targets(outputs, batch[1]), self.probabilities(outputs), len(outputs)
        sums = {"loss": self._summed_loss(outputs, batch[1], None)}
        if probabilities is None:
            errors = (outputs - targets).double()
            sums |= {"mae": errors.abs().mean() * rows, "mse": errors.square().mean() * rows}
        else:
            sums["top1"] = (probabilities.argmax(1) == batch[1]).sum()
        for name, metric in self._parts.metrics.items():
            # On the CPU, as in the driver's trial: a metric may use numpy, or tensors of its own.
            with full_precision("cpu"):
                value = metric(outputs.cpu(), targets.cpu())
            sums[name] = torch.as_tensor(value, device=outputs.device).double().mean() * rows
        return torch.stack([sums[name].double() for name in self.metrics]), probabilities

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"probabilities_out": name_of(self._loss) in _PROBABILITY_LOSSES}

    def _targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """In the outputs' own shape, so that nothing is broadcast by mistake."""
        return labels if self._parts.kind == "classes" else labels.float().reshape(outputs.shape)

    def _summed_loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        targets, kind = self._targets(outputs, labels), self._parts.kind
        if self._loss is not None:
            # CUDA's autocast refuses BCELoss, and would round the products in any other.
            with full_precision(outputs.device.type):
                value: Tensor = self._loss(outputs, targets)
            return value if getattr(self._loss, "reduction", "") == "sum" else value.mean() * len(outputs)
        if kind == "classes":
            return functional.cross_entropy(outputs, targets, weights, reduction="sum")
        if kind == "binary":
            each = None if weights is None else weights[labels].reshape(outputs.shape)
            return functional.binary_cross_entropy_with_logits(outputs, targets, each, reduction="sum")
        return functional.mse_loss(outputs, targets) * len(outputs)
