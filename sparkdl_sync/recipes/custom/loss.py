"""Calls a user's loss so that its micro-batches add up to the loss of the whole step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Loss
from sparkdl_sync.formats.model_card import LossUse
from sparkdl_sync.recipes.custom.weighted_means import WeightedMeans
from sparkdl_sync.tasks.outputs import OutputMath, main_output
from sparkdl_sync.torch_private import map_tensors


def name_of(function: object) -> str:
    """Name a function, or the class of a callable object."""
    return getattr(function, "__name__", type(function).__name__)


def in_float32(returned: Any) -> Any:
    """Undo mixed precision in all that a model returned."""
    return map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, returned)


class OwnLoss:
    """Turns a function that gives a batch's mean into one that gives its sum, and what that is divided by."""

    def __init__(self, function: Callable[..., Any], math: OutputMath, use: LossUse) -> None:
        self._function = function
        self._math = math
        self._use = use

    def __call__(self, returned: Any, labels: Tensor) -> Loss:
        main = main_output(returned)
        targets = self._math.targets(main, labels)
        given = in_float32(returned) if self._use.takes_all_outputs else main
        # CUDA's autocast refuses BCELoss, and would round the products in any other.
        with full_precision(main.device.type):
            return self._weighted(given, targets) if self._use.weighs_rows else self._plain(given, targets)

    def _plain(self, given: Any, targets: Tensor) -> Loss:
        value = self._function(given, targets)
        is_sum = getattr(self._function, "reduction", "") == "sum"
        return Loss(value if is_sum else value.mean() * len(targets))

    def _weighted(self, given: Any, targets: Tensor) -> Loss:
        with WeightedMeans() as means:
            value = self._function(given, targets)
        if means.divisor is None:
            return Loss(value.mean() * len(targets))
        return Loss(value.mean() * means.divisor, means.weight)
