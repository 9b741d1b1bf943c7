"""Adds up the squared norms of micro-batches' gradients, before they vanish into their sum."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from sparkdl_sync.engine.torch_private import norms

# Gradients are held until they take this much memory, and are then measured in one operation.
_HELD_BYTES = 32 * 2**20


@contextlib.contextmanager
def adding_squares(parameters: Iterable[nn.Parameter], total: Tensor) -> Iterator[None]:
    """Add to `total` the squared norm of the gradient of one backward pass, which runs within the block."""
    held: list[Tensor] = []
    held_bytes = 0

    def hold(gradient: Tensor) -> None:
        nonlocal held_bytes
        held.append(gradient.coalesce().values() if gradient.is_sparse else gradient)
        held_bytes += held[-1].nbytes
        if held_bytes >= _HELD_BYTES:
            add_held()

    def add_held() -> None:
        nonlocal held_bytes
        if held:
            total.add_(torch.square(norms(held)).sum())
        held.clear()
        held_bytes = 0

    with contextlib.ExitStack() as hooks:
        for parameter in parameters:
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(hold))
        yield
    add_held()
