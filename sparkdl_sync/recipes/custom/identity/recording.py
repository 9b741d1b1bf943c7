"""Records what some code gives from fixed weights, which are the same whatever weights the model came with."""

from __future__ import annotations

import contextlib
import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.engine.copying import copied
from sparkdl_sync.engine.randomness import kept_randomness, seed_generators
from sparkdl_sync.formats.computation import Computation, Result
from sparkdl_sync.recipes.custom.identity.plain_values import has_values
from sparkdl_sync.recipes.custom.identity.watch import Watch

# These are prime, so that they share no period with a tensor's dimensions.
_FOLD = 1021
_VALUES_DRAWN = 65_537
_NUMBERS_STORED = 8
# Another processor rounds otherwise. How far that moves a result is judged from weights that are moved a little.
_NUDGE = 1e-6
_MARGIN = 30
_LEAST_TOLERANCE = 1e-4

# It yields the name of each result, and its tensors.
Compute = Callable[[], Iterator[tuple[str, Iterable[Tensor]]]]


def with_fixed_weights(model: nn.Module) -> nn.Module:
    """Copy a model, with values in its parameters and buffers that follow from their names and shapes alone."""
    fixed = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if type(tensor) in (Tensor, nn.Parameter) and has_values(tensor):
            values = (
                _fixed(name, tensor.shape).to(tensor.dtype) if tensor.is_floating_point() else torch.ones_like(tensor)
            )
            fixed[tensor] = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    return copied(model, fixed)


def recorded(
    model: nn.Module, parts: Mapping[str, Any], *computations: Compute, tolerances: Mapping[str, float] = {}
) -> Computation:
    """Run each computation twice. One that fails on the fixed weights of `model` has only what it gave until then.

    `tolerances` are relative, for the results that do not round as the model's outputs do.
    """
    first, watch = _once(model, parts, computations)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data.mul_(1 + _NUDGE)
    second, later = _once(model, parts, computations)
    usual = max(_LEAST_TOLERANCE, rounding_of(model))
    results = {}
    for name in filter(second.__contains__, first):
        least = tolerances.get(name, usual) * math.hypot(*first[name])
        results[name] = Result(numbers=first[name], tolerance=least + _MARGIN * math.dist(first[name], second[name]))
    values = {name: text if later.values.get(name) == text else None for name, text in watch.values.items()}
    return Computation(results=results, source=watch.source, values=values)


def rounding_of(model: nn.Module) -> float:
    """Give the relative error that the coarsest type among a model's weights may bring."""
    return 8 * max((torch.finfo(each.dtype).eps for each in model.parameters() if each.is_floating_point()), default=0)


def folded(tensors: Iterable[Tensor]) -> Tensor:
    """Add all the values of some tensors into one short vector. That is linear, and keeps about their norm."""
    total = torch.zeros(_FOLD, dtype=torch.float64)
    for tensor in tensors:
        values = (tensor.coalesce().values().sum(0) if tensor.is_sparse else tensor).detach().flatten()
        whole = len(values) // _FOLD * _FOLD
        total += values[:whole].view(-1, _FOLD).sum(0, dtype=torch.float64)
        total[: len(values) - whole] += values[whole:]
    return total


def folded_gradient(model: nn.Module, total: Tensor) -> Tensor:
    """Fold each parameter's gradient as it comes, so that the driver never holds a whole one."""
    parts = [folded([])]

    def take(parameter: Tensor) -> None:
        parts.append(folded([] if parameter.grad is None else [parameter.grad]))
        parameter.grad = None

    model.zero_grad()
    with contextlib.ExitStack() as hooks:
        for parameter in model.parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(take))
        total.backward()
    return torch.stack(parts).sum(0)


def _once(
    model: nn.Module, parts: Mapping[str, Any], computations: Iterable[Compute]
) -> tuple[dict[str, tuple[float, ...]], Watch]:
    watch = Watch(model, parts)
    projection = np.random.RandomState(0).randn(_NUMBERS_STORED, _FOLD)
    results = {}
    for compute in computations:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), kept_randomness():
            seed_generators(0)
            with unchanged_buffers(model), watch.on():
                for name, tensors in compute():
                    results[name] = tuple((projection @ folded(tensors).nan_to_num(0, 0, 0).numpy()).tolist())
    return results, watch


def _fixed(name: str, shape: torch.Size) -> Tensor:
    """A vector may be a variance, and so is positive. A matrix keeps the scale of what it is applied to."""
    size = shape.numel()
    drawn = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, min(size, _VALUES_DRAWN))
    drawn = 0.6 + 0.4 * drawn if len(shape) < 2 else drawn * math.sqrt(3 * shape[0] / size)
    return torch.from_numpy(np.resize(drawn.astype(np.float32), shape))
