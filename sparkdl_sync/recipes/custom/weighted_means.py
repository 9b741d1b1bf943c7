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
_USUAL_IGNORED = -100


class WeightedMeans(TorchFunctionMode):
    """Within the block, notes the weight of the first such mean. A mean of no targets becomes 0 instead of NaN."""

    def __init__(self) -> None:
        super().__init__()
        self.weight: Tensor | None = None
        self.ignored_label: int | None = None
        self.may_weigh_rows = False  # whether other rows may well weigh more or less than these

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function not in _SIGNATURES:
            return function(*args, **(kwargs or {}))
        call = _SIGNATURES[function].bind(*args, **(kwargs or {}))
        call.apply_defaults()
        given = call.arguments
        targets, class_weights, ignored = given["target"], given["weight"], given["ignore_index"]
        if targets.is_floating_point():  # The mean over probabilities is a plain one.
            return function(**given)
        self.ignored_label = ignored
        if given["reduction"] != "mean" or given["size_average"] is not None or given["reduce"] is not None:
            return function(**given)
        total = _total_weight(targets, class_weights, ignored)
        if self.weight is None:
            self.weight = total if class_weights is None else total / class_weights.mean()
            self.may_weigh_rows = class_weights is not None or ignored != _USUAL_IGNORED
        # The graph must stay as it is, because a checkpoint computes its part again outside this block.
        if class_weights is not None and given["input"].requires_grad:
            given["input"] = given["input"].view_as(given["input"])
            given["input"].register_hook(lambda gradient: gradient.masked_fill(total == 0, 0))
        value = function(**given)
        value.data.masked_fill_(total == 0, 0)
        return value


def _total_weight(targets: Tensor, class_weights: Tensor | None, ignored: int) -> Tensor:
    counts = targets != ignored
    if class_weights is None:
        return counts.sum(dtype=torch.float32)
    return (class_weights.detach()[targets.where(counts, 0).long()] * counts).sum()
