"""Lets one pass over several micro-batches compute what a pass for each would, where layers look beyond a row."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkdl_sync.engine.batch import Part


def dropouts(model: nn.Module) -> list[nn.Dropout]:
    """List a model's plain dropout layers that drop anything."""
    return [layer for layer in model.modules() if type(layer) is nn.Dropout and 0 < layer.p < 1]


@contextlib.contextmanager
def layers_by_part(model: nn.Module, parts: Sequence[Part]) -> Iterator[None]:
    """Within the block, dropout and batch norm treat each part as a batch of its own."""
    forwards = _forwards(model, parts) if parts else {}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


def _forwards(model: nn.Module, parts: Sequence[Part]) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    sizes = [part.size for part in parts]
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    if dropping := [layer for layer in dropouts(model) if layer.training]:
        generators = [torch.Generator().manual_seed(part.seed) for part in parts]
        forwards |= {layer: functools.partial(_dropped, 1 - layer.p, sizes, generators) for layer in dropping}
    if norms := [layer for layer in model.modules() if type(layer) is nn.BatchNorm2d and layer.training]:
        shares = torch.tensor(sizes) / sum(sizes)
        forwards |= {layer: functools.partial(_normalised, layer, sizes, shares) for layer in norms}
    return forwards


def _dropped(kept: float, sizes: list[int], generators: Sequence[torch.Generator], values: Tensor) -> Tensor:
    """Each part's masks come from its own seed. They are those that torch draws on a CPU."""
    mask = torch.empty_like(values)
    for rows, generator in zip(mask.split(sizes), generators, strict=True):
        rows.bernoulli_(kept, generator=generator)
    return values * mask.div_(kept)


def _normalised(layer: Any, sizes: list[int], shares: Tensor, values: Tensor) -> Tensor:
    """Each part starts from the same running statistics, and its change counts by its rows."""
    means = torch.stack([layer.running_mean] * len(sizes))
    variances = torch.stack([layer.running_var] * len(sizes))
    normalised = [
        functional.batch_norm(rows, mean, variance, layer.weight, layer.bias, True, layer.momentum, layer.eps)
        for rows, mean, variance in zip(values.split(sizes), means, variances, strict=True)
    ]
    torch.mv(means.T, shares, out=layer.running_mean)
    torch.mv(variances.T, shares, out=layer.running_var)
    layer.num_batches_tracked.add_(len(sizes))
    return torch.cat(normalised)
