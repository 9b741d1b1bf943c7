"""Optimizers for very large batches, which scale each layer's step to the size of its weights.

Biases and the scales of norms take plain steps, as does a layer whose weights or update are all zero.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparkdl_sync import torch_private
from sparkdl_sync.engine.optim.light_optimizer import LightOptimizer
from sparkdl_sync.torch_private import norms

_BETAS = (0.9, 0.999)
_EPSILON = 1e-6


class _Layerwise(LightOptimizer):
    def _alike(self) -> Iterator[tuple[dict[str, Any], list[Any], bool]]:
        """Yield lists of parameters that take the same kind of step, with their group and whether it is scaled."""
        for group in self.param_groups:
            for is_scaled in (True, False):
                weights = [w for w in group["params"] if w.grad is not None and (w.ndim > 1) == is_scaled]
                if weights:
                    yield group, weights, is_scaled


class Lars(_Layerwise):
    """Algorithm 1 of You et al., arXiv 1708.03888."""

    @torch.no_grad()
    def step(self) -> None:
        for group, weights, is_scaled in self._alike():
            gradients = [tensor.grad for tensor in weights]
            decay = group["weight_decay"]
            updates = list(torch_private.foreach_add(gradients, weights, alpha=decay))
            if is_scaled:
                sizes = norms(weights)
                torch_private.foreach_mul_(updates, _ratios(group["trust"] * sizes, norms(gradients) + decay * sizes))
            velocities = self._moments(weights, "momentum_buffer")
            torch_private.foreach_mul_(velocities, group["momentum"])
            torch_private.foreach_add_(velocities, updates, alpha=group["lr"])
            torch_private.foreach_sub_(weights, velocities)


class Lamb(_Layerwise):
    """Algorithm 2 of You et al., arXiv 1904.00962."""

    @torch.no_grad()
    def step(self) -> None:
        for group, weights, is_scaled in self._alike():
            updates = self._adam_directions(weights)
            torch_private.foreach_add_(updates, weights, alpha=group["weight_decay"])
            if is_scaled:
                torch_private.foreach_mul_(updates, _ratios(norms(weights), norms(updates)))
            torch_private.foreach_sub_(weights, updates, alpha=group["lr"])

    def _adam_directions(self, weights: list[Any]) -> list[Tensor]:
        """Bring the moments up to date, and give each corrected mean over the root of the corrected square."""
        gradients = [tensor.grad for tensor in weights]
        means = self._moments(weights, "exp_avg")
        squares = self._moments(weights, "exp_avg_sq")
        torch_private.foreach_lerp_(means, gradients, 1 - _BETAS[0])
        torch_private.foreach_mul_(squares, _BETAS[1])
        torch_private.foreach_addcmul_(squares, gradients, gradients, 1 - _BETAS[1])
        for tensor in weights:
            self.state[tensor]["step"] = self.state[tensor].get("step", 0) + 1
        steps = [self.state[tensor]["step"] for tensor in weights]
        directions = list(torch_private.foreach_div(means, [1 - _BETAS[0] ** step for step in steps]))
        roots = torch_private.foreach_div(squares, [1 - _BETAS[1] ** step for step in steps])
        torch_private.foreach_sqrt_(roots)
        torch_private.foreach_add_(roots, _EPSILON)
        torch_private.foreach_div_(directions, roots)
        return directions


def _ratios(weight_norms: Tensor, update_norms: Tensor) -> tuple[Tensor, ...]:
    return torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1).unbind()
