"""Runs training passes that can be compared with each other, whichever rows they have."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.engine.optim.built_in import BATCH_NORMS
from sparkdl_sync.engine.randomness import kept_randomness, seed_generators

# Batch norm is meant to see one micro-batch. The others draw out of sight.
_UNSTEADY = (BATCH_NORMS, nn.MultiheadAttention, nn.RNNBase, nn.RReLU)
_DRAW_REALS = {"rand", "rand_like", "randn", "randn_like", "normal_", "uniform_", "exponential_"}
_DRAW_INTEGERS = {"randint", "randint_like"}
_DRAW_FLAGS = {"bernoulli", "bernoulli_"}
_GOLDEN_RATIO = 0.6180339887


@contextlib.contextmanager
def steady(model: nn.Module) -> Iterator[nn.Module]:
    """Within the block, a model in training mode has no dropout, and every row gets the same noise."""
    for layer in model.modules():
        if isinstance(layer, _UNSTEADY):
            layer.eval()
    with torch.enable_grad(), unchanged_buffers(model), _SameDraws():
        yield model


class _SameDraws(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention":
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs = {key: value for key, value in kwargs.items() if key != "dropout_p"}
        if name not in _DRAW_REALS | _DRAW_INTEGERS | _DRAW_FLAGS:
            return function(*args, **kwargs)
        with kept_randomness():
            seed_generators(0)
            drawn: Tensor = function(*args, **kwargs)
        same = _pattern(drawn)
        if name in _DRAW_INTEGERS:
            same = drawn.flatten()[:1].clone().reshape(-1 if drawn.ndim else ())
        elif name in _DRAW_FLAGS:
            usual = args[0] if name == "bernoulli" else 0.5
            same = same < (args[1] if len(args) > 1 else kwargs.get("p", usual))
        if drawn.numel():
            drawn.data.copy_(same)
        return drawn


def _pattern(drawn: Tensor) -> Tensor:
    """Give numbers between 0 and 1 that differ only along the last dimension, unless that may be the rows."""
    places = torch.arange(drawn.shape[-1]) if drawn.ndim > 1 else torch.tensor(0)
    return ((places + 1) * _GOLDEN_RATIO).frac()
