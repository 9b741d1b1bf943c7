"""Calls a user's loss so that its micro-batches add up to the loss of the whole step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Loss
from sparkdl_sync.formats.model_card import LossUse
from sparkdl_sync.recipes.custom.weighted_means import WeightedMeans
from sparkdl_sync.tasks.outputs import OutputMath, main_output
from sparkdl_sync.torch_private import map_tensors


def in_float32(returned: Any) -> Any:
    """Undo mixed precision in all that a model returned."""
    return map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, returned)


def read_weight(loss: Tensor, given: Any) -> tuple[Tensor, Tensor | None]:
    """Give a mean, and the weight that a user returned with it. A mean of nothing is NaN, and is cut off its graph."""
    if given is None:
        return loss, None
    weight = torch.as_tensor(given, device=loss.device).detach().float().sum()
    return loss if weight else torch.zeros_like(loss), weight


def summed(loss: Tensor, weight: Tensor | None, rows: int, use: LossUse) -> Loss:
    """Turn what a user's code gave for a micro-batch into a term of the step's sum."""
    if use.sum_factor:
        return Loss(loss * use.sum_factor)
    if weight is None:
        return Loss(loss * rows)
    weight = weight / use.weight_of_a_row
    return Loss(loss * weight, weight)


class OwnLoss:
    """Turns a function that gives a batch's mean into one that gives its sum, and what that is divided by."""

    def __init__(self, function: Callable[..., Any], math: OutputMath, use: LossUse) -> None:
        self._function = function
        self._math = math
        self._use = use

    def __call__(self, returned: Any, labels: Tensor) -> Loss:
        use = self._use
        main = main_output(returned)
        targets = self._math.targets(main, labels)
        means = WeightedMeans()
        # CUDA's autocast refuses BCELoss, and would round the products in any other.
        with full_precision(main.device.type), means if use.weighs_rows else contextlib.nullcontext():
            given = in_float32(returned) if use.takes_all_outputs else main
            value = self._function(given, targets.flatten() if use.takes_flat_labels else targets)
        named = value if isinstance(value, Mapping) else {"loss": value}
        loss, weight = read_weight(named["loss"].mean(), named.get("weight"))
        return summed(loss, means.weight if weight is None else weight, len(targets), use)
