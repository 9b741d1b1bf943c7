"""Brings the buffers that a model derives from its weights into agreement with weights that were averaged.

A spectral norm keeps the first singular vectors of its weight. Their average is not that of the averaged weight.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm

from sparkdl_sync.engine.buffer_slots import unchanged_buffers
from sparkdl_sync.torch_private import hooks_of

# Each is one step of a power iteration, whose estimate of a norm is then within about 1%.
_ROUNDS = 64


@torch.no_grad()
def derive_again(model: nn.Module, trained: nn.Module, own: Collection[str], one_pass: Callable[[], object]) -> None:
    """Start from the `trained` model's buffers, and repeat what derives them. The model must be in training mode.

    torch's spectral norms need no data. Those that `own` names are derived by a pass. No others change.
    """
    updates = [one_pass] if own else []
    names = set(own)
    for buffers, update in _spectral_norms(model):
        names.update(buffers)
        updates.append(update)
    if not names:
        return
    with unchanged_buffers(model):
        for name in names:
            model.get_buffer(name).copy_(trained.get_buffer(name))
        for update in updates:
            for _ in range(_ROUNDS):
                update()
        derived = {name: model.get_buffer(name).clone() for name in names}
    for name, values in derived.items():
        model.get_buffer(name).copy_(values)


def _spectral_norms(model: nn.Module) -> Iterator[tuple[list[str], Callable[[], object]]]:
    """Yield the names of the buffers of each of torch's two forms, with a function that computes the weight."""
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if isinstance(module, parametrize.ParametrizationList):
            for index, part in module.named_children():
                if hasattr(part, "n_power_iterations"):  # Its class is private.
                    yield [name for name, _ in part.named_buffers(prefix=prefix + index)], module
        for hook in hooks_of(module):
            if isinstance(hook, SpectralNorm):
                yield [f"{prefix}{hook.name}_u", f"{prefix}{hook.name}_v"], functools.partial(hook, module, ())
