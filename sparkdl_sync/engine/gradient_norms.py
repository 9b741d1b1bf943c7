"""Adds up the squared norms of micro-batches' gradients, before they vanish into their sum."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from sparkdl_sync.engine.autograd_graph import reached_once
from sparkdl_sync.torch_private import norms

# Gradients are held until they take this much memory, and are then measured in one operation.
_HELD_BYTES = 32 * 2**20


@contextlib.contextmanager
def adding_squares(loss: Tensor, parameters: Iterable[nn.Parameter], total: Tensor) -> Iterator[None]:
    """Add to `total` the squared norm of the gradient of a loss, whose backward pass runs within the block."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    come_whole = reached_once(loss) if trained else set()
    unfinished: dict[nn.Parameter, Tensor] = {}  # the sums so far of gradients that may come in parts
    held: list[Tensor] = []
    held_bytes = 0

    def arrive(parameter: nn.Parameter, gradient: Tensor | None) -> None:
        if gradient is None:  # An autograd function may give none.
            return
        if parameter in come_whole:
            hold(gradient)
        elif (earlier := unfinished.get(parameter)) is None:
            unfinished[parameter] = gradient
        else:
            # torch adds a sparse tensor to a dense one, and not the other way round.
            unfinished[parameter] = gradient + earlier if earlier.is_sparse else earlier + gradient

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
        for parameter in trained:
            hooks.enter_context(parameter.register_hook(functools.partial(arrive, parameter)))
        yield
    for gradient in unfinished.values():
        hold(gradient)
    add_held()
