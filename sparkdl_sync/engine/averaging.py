"""An exponential average of the weights, which is validated and exported in their place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Container, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm

from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.engine.deferred import held
from sparkdl_sync.engine.frozen import ChangingWeights
from sparkdl_sync.torch_private import foreach_lerp_, hooks_of

# Each is one step of a power iteration, whose estimate of a norm is then within about 1%.
_ROUNDS = 64


class Averaged:
    """Its model is a `twin` of the trained one. The buffers in `unbounded` are copied, not averaged."""

    def __init__(self, trained: nn.Module, twin: nn.Module, unbounded: Container[str], *, may_set_apart: bool) -> None:
        self._trained = trained
        self._unbounded = unbounded
        self.model = twin
        self.changing = ChangingWeights(self.model, may_set_apart=may_set_apart)
        self._total = 0.0  # of the steps' shares, which tends to 1

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """Take in the weights after a step. Dividing by the total keeps the untrained weights out of the average."""
        self._total = decay * self._total + 1 - decay
        named = zip(self.model.parameters(), self._trained.parameters(), strict=True)
        pairs: list[tuple[Any, Any]] = [(held(own), held(given)) for own, given in named if own is not given]
        pairs = [(own, given) for own, given in pairs if own is not None]
        buffers = dict(self._trained.named_buffers())
        for name, own in self.model.named_buffers():
            given = buffers[name]
            if own.is_floating_point() and own.shape == given.shape and name not in self._unbounded:
                pairs.append((own, given))
            else:
                own.data = given.clone()
        if pairs:
            foreach_lerp_([own for own, _ in pairs], [given for _, given in pairs], (1 - decay) / self._total)

    def state_dict(self) -> dict[str, Any]:
        """Give the averages, and the total of their shares."""
        buffers = dict(self.model.named_buffers())
        return {"weights": self.changing.state_dict(), "buffers": buffers, "total": self._total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what `state_dict` gave."""
        for name, buffer in self.model.named_buffers():
            buffer.data = state["buffers"][name].to(buffer.device, copy=True)
        self.changing.load_state_dict(state["weights"])
        self._total = state["total"]


@torch.no_grad()
def derive_again(model: nn.Module, trained: nn.Module, own: Collection[str], one_pass: Callable[[], object]) -> None:
    """Start from the `trained` model's buffers, and repeat what derives them. The model must be in training mode.

    A spectral norm keeps the first singular vectors of its weight. Their average is not that of the averaged weight.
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
