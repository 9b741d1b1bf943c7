"""Muon: momentum that is made nearly orthogonal, for filters and matrices (Jordan et al., 2024)."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from sparkdl_sync.engine.optim.adamw import AdamW

# The authors' quintic, which lifts small singular values quickly and leaves all of them near 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_EPSILON = 1e-7


class Muon(AdamW):
    """A group that has a `momentum` takes Muon's step, and any other AdamW's."""

    _step_supports_amp_scaling = False

    def _update(self, group: dict[str, Any], parameters: list[Any]) -> None:
        if "momentum" not in group:
            super()._update(group, parameters)
            return
        for weights in parameters:
            state = self.state[weights]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(weights)
            velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(weights.grad)
            direction = weights.grad.add(velocity, alpha=group["momentum"]) if group["nesterov"] else velocity
            update = orthogonalised(direction.flatten(1))
            rows, columns = update.shape
            weights.mul_(1 - group["lr"] * group["weight_decay"])
            weights.sub_(update.reshape(weights.shape), alpha=group["lr"] * math.sqrt(max(1, rows / columns)))


def orthogonalised(matrix: Tensor) -> Tensor:
    """Bring a matrix's singular values near 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _COEFFICIENTS
    current: Tensor = matrix / (torch.linalg.matrix_norm(matrix) + _EPSILON)
    for _ in range(_ITERATIONS):
        gram = current @ current.T
        current = torch.addmm(current, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), current, beta=linear)
    return current
