"""The losses of a model that learns to predict a label."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparkdl_sync.engine.task import Loss
from sparkdl_sync.engine.torch_private import map_tensors
from sparkdl_sync.tasks.outputs import Outputs, main_output
from sparkdl_sync.tasks.targets import Targets, Weighted

# It takes all that a model returned, and the targets.
LossFunction = Callable[[Any, Targets], Loss]


@dataclass(frozen=True)
class Losses:
    """Class weights and label smoothing change the loss in training only."""

    training: LossFunction
    evaluation: LossFunction
    weighs_rows: bool = False
    ignored_label: int | None = None


def balancing_weights(class_rows: Sequence[int], device: torch.device) -> Tensor:
    """Weigh the classes so that each counts the same in all, and the mean weight of a row is 1."""
    rows = torch.tensor(class_rows, dtype=torch.float32, device=device)
    return rows.sum() / (rows > 0).sum() / rows.clamp(min=1)


def usual_loss(outputs: Outputs, class_weights: Tensor | None = None) -> LossFunction:
    """Give the loss that goes with a kind of output."""

    def loss(returned: Any, targets: Targets) -> Loss:
        if not isinstance(targets, Weighted):
            return Loss(outputs.summed_loss(main_output(returned), targets, class_weights))
        of_rows = outputs.row_losses(main_output(returned), targets.labels, class_weights)
        return Loss((of_rows * targets.weights).sum(), targets.weights.sum())

    return loss


def with_row_weights(own: Callable[[Any, Tensor], Loss]) -> LossFunction:
    """Let a loss that knows nothing of weights take them. It is called once for the rows of each weight."""

    def loss(returned: Any, targets: Targets) -> Loss:
        if not isinstance(targets, Weighted):
            return own(returned, targets)
        totals = []
        divisors = []
        for weight in targets.weights.unique():
            rows = targets.weights == weight
            total, divisor, _ = own(_some_rows(returned, rows), targets.labels[rows])
            totals.append(weight * total)
            divisors.append(weight * (rows.sum() if divisor is None else divisor))
        return Loss(torch.stack(totals).sum(), torch.stack(divisors).sum())

    return loss


def _some_rows(returned: Any, rows: Tensor) -> Any:
    return map_tensors(lambda tensor: tensor[rows] if tensor.shape[:1] == rows.shape else tensor, returned)


def over_members(single: LossFunction) -> LossFunction:
    """Give the mean loss of an ensemble, whose outputs are members x rows x outputs."""

    def loss(returned: Tensor, targets: Targets) -> Loss:
        members = len(returned)
        repeated = map_tensors(lambda tensor: torch.cat([tensor] * members), targets)
        total, weight, _ = single(returned.flatten(0, 1), repeated)
        return Loss(total / members, None if weight is None else weight / members)

    return loss
