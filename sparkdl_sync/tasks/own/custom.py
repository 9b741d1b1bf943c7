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
from sparkdl_sync.engine.optim import built_in
from sparkdl_sync.engine.task import IGNORED, Batch, Loss, Measurement
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.definition import PYTHON
from sparkdl_sync.tasks.images.classification import ImageClassification
from sparkdl_sync.tasks.inputs import full_precision
from sparkdl_sync.tasks.own.outputs import main_output, map_tensors
from sparkdl_sync.tasks.own.weighted_means import WeightedMeans
from sparkdl_sync.tasks.subject import Subject

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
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
        parts = subject.parts
        assert parts is not None
        self._parts = parts
        self._loss = parts.loss.to(device) if isinstance(parts.loss, nn.Module) else parts.loss
        self._batch_metrics = {} if parts.whole_metrics else parts.metrics
        usual = ["mae", "mse"] if parts.kind == "regression" else ["top1"]
        self.head = ""
        self.metrics = list(dict.fromkeys(["loss", *usual, *self._batch_metrics]))
        self.whole_metrics = parts.metrics if parts.whole_metrics else {}
        self.weighs_rows = parts.loss_use.weighs_rows

    def build_model(self) -> nn.Module:
        return copy.deepcopy(self._parts.model)

    def build_optimizer(self, model: nn.Module) -> Any:
        if self._parts.optimizer is None:
            return built_in.build(model, self.config)
        optimizer = self._parts.optimizer(model.parameters())
        for group in optimizer.param_groups:
            group["initial_lr"] = float(group["lr"])
        return optimizer

    def labels(self, stored: list[Any]) -> Tensor:
        if self.subject.table is None:
            return super().labels(stored)
        values = torch.from_numpy(np.frombuffer(bytearray().join(stored), np.float64).reshape(len(stored), -1))
        return values.float() if self._parts.kind == "regression" else values[:, 0].long()

    def forward(self, model: nn.Module, inputs: Tensor) -> Any:
        if len(inputs) == 1:
            # An epoch can end on one row, which has no variance.
            for module in model.modules():
                if isinstance(module, BATCH_NORMS):
                    module.eval()
        returned = model(inputs)
        if self._parts.loss_use.takes_all_outputs:
            return map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, returned)
        return main_output(returned).float()

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return main_output(super().outputs(model, batch)).float()

    def probabilities(self, outputs: Tensor) -> Tensor | None:
        if self._parts.kind != "binary":
            return outputs.softmax(1) if self._parts.kind == "classes" else None
        positive = (
            outputs.reshape(-1, 1) if name_of(self._loss) in _PROBABILITY_LOSSES else outputs.reshape(-1, 1).sigmoid()
        )
        return torch.cat([1 - positive, positive], 1)

    def _training_loss(self, returned: Any, labels: Tensor) -> Loss:
        if self._loss is None and self._parts.kind == "classes":
            return super()._training_loss(returned, labels)
        if self.config.label_smoothing:
            raise UsageError("label_smoothing is for the default loss over several outputs. Smooth in your own loss.")
        return self.summed_loss(returned, labels, self._weights)

    def measure(self, model: nn.Module, batch: Batch) -> Measurement:
        returned = self.forward(model, self.model_inputs(batch, training=False))
        outputs = main_output(returned).float()
        labels = batch[1]
        targets = self.targets(outputs, labels)
        probabilities = self.probabilities(outputs)
        rows = outputs.new_full((), len(outputs))
        loss = self.summed_loss(returned, labels)
        # Each metric has its sum, and what that is divided by.
        pairs = {"loss": (loss.total, rows if loss.weight is None else loss.weight)}
        if probabilities is None:
            errors = (outputs - targets).double()
            pairs["mae"] = (errors.abs().mean() * rows, rows)
            pairs["mse"] = (errors.square().mean() * rows, rows)
        else:
            if (ignored := self._parts.loss_use.ignored_label) is not None:
                labels = labels.masked_fill(labels == ignored, IGNORED)
            pairs["top1"] = ((probabilities.argmax(1) == labels).sum(), (labels != IGNORED).sum())
        for name, metric in self._batch_metrics.items():
            pairs[name] = (metric_value(metric, outputs, targets).to(outputs.device) * rows, rows)
        sums = torch.stack([pairs[name][0].double() for name in self.metrics])
        counts = torch.stack([pairs[name][1].double() for name in self.metrics])
        return Measurement(sums, counts, labels, probabilities, outputs, targets)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "probabilities_out": name_of(self._loss) in _PROBABILITY_LOSSES,
            "own_loss": self._loss is not None,
            "python": PYTHON,
            "code": dict(self.subject.code),
        }

    def targets(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Give labels as a loss takes them. Numbers get the outputs' shape, so that nothing is broadcast by mistake."""
        return labels if self._parts.kind == "classes" else labels.float().reshape(outputs.shape)

    def summed_loss(self, returned: Any, labels: Tensor, class_weights: Tensor | None = None) -> Loss:
        outputs = main_output(returned)
        targets = self.targets(outputs, labels)
        if self._loss is not None:
            # CUDA's autocast refuses BCELoss, and would round the products in any other.
            with full_precision(outputs.device.type):
                return self._own_loss(returned, targets)
        if self._parts.kind == "classes":
            return Loss(functional.cross_entropy(outputs, targets, class_weights, reduction="sum"))
        if self._parts.kind == "binary":
            each = None if class_weights is None else class_weights[labels].reshape(outputs.shape)
            return Loss(functional.binary_cross_entropy_with_logits(outputs, targets, each, reduction="sum"))
        return Loss(functional.mse_loss(outputs, targets) * len(outputs))

    def _own_loss(self, returned: Any, targets: Tensor) -> Loss:
        assert self._loss is not None
        if not self.weighs_rows:
            value = self._loss(returned, targets)
            return Loss(value if getattr(self._loss, "reduction", "") == "sum" else value.mean() * len(targets))
        with WeightedMeans() as means:
            value = self._loss(returned, targets)
        if means.divisor is None:
            return Loss(value.mean() * len(targets))
        return Loss(value.mean() * means.divisor, means.weight)


def metric_value(metric: Any, outputs: Tensor, targets: Tensor) -> Tensor:
    """Call a user's metric on the CPU, as the driver's trial does: it may use numpy, or tensors of its own."""
    with full_precision("cpu"):
        return torch.as_tensor(metric(outputs.cpu(), targets.cpu())).double().mean()
