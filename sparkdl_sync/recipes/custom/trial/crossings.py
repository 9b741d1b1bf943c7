"""Watches for tensors of rows x rows, which a loss makes on purpose or by a slip in broadcasting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_BROADCASTING_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div")


class Crossings(TorchFunctionMode):
    """Notes how the rows of a batch meet within the block."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self.has_pairs = False  # whether a tensor has two dimensions of rows, or of two views of each
        # The shapes of outputs and targets that met as rows x rows, because only one had a dimension of 1.
        self.slip: tuple[list[int], list[int]] | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not isinstance(result, Tensor) or result.is_nested:
            return result
        rows = self._rows
        self.has_pairs |= sum(length in (rows, 2 * rows) for length in result.shape) > 1
        if len(args) > 1 and isinstance(args[0], Tensor) and isinstance(args[1], Tensor):
            flat, wide = sorted(args[:2], key=Tensor.dim)
            are_unlike = flat.shape[:1] == (rows,) and wide.shape == (rows, 1, *flat.shape[1:])
            is_crossed = result.shape == (rows, *flat.shape) or function.__name__ in _BROADCASTING_LOSSES
            if are_unlike and is_crossed and flat.requires_grad != wide.requires_grad:
                self.slip = (list(args[0].shape), list(args[1].shape))
        return result
