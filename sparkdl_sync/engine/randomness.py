"""Controls what a model draws: the global generators, which a user's code uses, and the masks of dropout."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sparkdl_sync.engine.batch import Part


def seed_generators(seed: int) -> None:
    """Seed the generators of Python, numpy and torch's CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def kept_randomness() -> Iterator[None]:
    """Put the generators back after the block. In the user's own process, they are not ours to seed."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def dropouts(model: nn.Module) -> list[nn.Dropout]:
    """List a model's plain dropout layers that drop anything."""
    return [layer for layer in model.modules() if type(layer) is nn.Dropout and 0 < layer.p < 1]


@contextlib.contextmanager
def dropping_by_part(model: nn.Module, parts: Sequence[Part]) -> Iterator[None]:
    """Let one pass over several micro-batches drop the values that a pass for each would.

    Within the block, each part's masks come from its own seed. They are those that torch draws on a CPU.
    """
    layers = [layer for layer in dropouts(model) if layer.training] if parts else []
    generators = [torch.Generator().manual_seed(part.seed) for part in parts] if layers else []
    for layer in layers:
        vars(layer)["forward"] = functools.partial(_dropped, 1 - layer.p, parts, generators)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _dropped(kept: float, parts: Sequence[Part], generators: Sequence[torch.Generator], values: Tensor) -> Tensor:
    mask = torch.empty_like(values)
    for rows, generator in zip(mask.split([part.size for part in parts]), generators, strict=True):
        rows.bernoulli_(kept, generator=generator)
    return values * mask.div_(kept)
