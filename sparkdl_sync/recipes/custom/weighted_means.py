"""Finds what a user's loss divides by, so that its micro-batches add up to the loss of the whole step.

With class weights or an ignored label, torch's cross-entropy divides by the targets' total weight and not by the
rows. The calls are watched, because they may stand inside any function or module.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SIGNATURES = {function: inspect.signature(function) for function in (functional.cross_entropy, functional.nll_loss)}


class WeightedMeans(TorchFunctionMode):
    """Within the block, notes the weight of the first such mean. A mean of no targets becomes 0 instead of NaN."""

    def __init__(self) -> None:
        super().__init__()
        self.weight: Tensor | None = None
        self.divisor: Tensor | None = None  # the weight, or 1 where that is 0
        self.ignored_label: int | None = None
        self.has_class_weights = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function not in _SIGNATURES:
            return function(*args, **(kwargs or {}))
        call = _SIGNATURES[function].bind(*args, **(kwargs or {}))
        call.apply_defaults()
        given = call.arguments
        if given["target"].is_floating_point():  # The mean over probabilities is a plain one.
            return function(**given)
        self.ignored_label = given["ignore_index"]
        if given["reduction"] != "mean" or given["size_average"] is not None or given["reduce"] is not None:
            return function(**given)
        total = _total_weight(given["target"], given["weight"], given["ignore_index"])
        # Weights of any scale then add up to about the number of rows, which suits float16 and exact sums.
        unit = 1 if given["weight"] is None else given["weight"].mean()
        divisor = torch.where(total > 0, total, unit)
        if self.weight is None:
            self.weight = total / unit
            self.divisor = divisor / unit
            self.has_class_weights = given["weight"] is not None
        return function(**given | {"reduction": "sum"}) / divisor


def _total_weight(targets: Tensor, class_weights: Tensor | None, ignored: int) -> Tensor:
    counts = targets != ignored
    if class_weights is None:
        return counts.sum(dtype=torch.float32)
    return (class_weights.detach()[targets.where(counts, 0).long()] * counts).sum()
