"""An exponential average of the weights, which is validated and exported in their place."""

from __future__ import annotations

import copy
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from sparkdl_sync.engine.frozen import ChangingWeights
from sparkdl_sync.torch_private import foreach_lerp_


class Averaged:
    """A copy of a model that shares its frozen parameters. The buffers in `unbounded` are copied, not averaged."""

    def __init__(self, trained: nn.Module, unbounded: Container[str], *, may_set_apart: bool) -> None:
        self._trained = trained
        self._unbounded = unbounded
        self.model = copy.deepcopy(trained, {id(p): p for p in trained.parameters() if not p.requires_grad})
        self.changing = ChangingWeights(self.model, may_set_apart=may_set_apart)
        self._total = 0.0  # of the steps' shares, which tends to 1

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """Take in the weights after a step. Dividing by the total keeps the untrained weights out of the average."""
        self._total = decay * self._total + 1 - decay
        named = zip(self.model.parameters(), self._trained.parameters(), strict=True)
        pairs: list[tuple[Any, Any]] = [(own, given) for own, given in named if own is not given]
        buffers = dict(self._trained.named_buffers())
        for name, own in self.model.named_buffers():
            given = buffers[name]
            if own.is_floating_point() and own.shape == given.shape and name not in self._unbounded:
                pairs.append((own, given))
            else:
                own.data = given.clone()
        foreach_lerp_([own for own, _ in pairs], [given for _, given in pairs], (1 - decay) / self._total)

    def state_dict(self) -> dict[str, Any]:
        """Give the averages, and the total of their shares."""
        buffers = dict(self.model.named_buffers())
        return {"weights": self.changing.state_dict(), "buffers": buffers, "total": self._total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what `state_dict` gave."""
        for name, buffer in self.model.named_buffers():
            buffer.data = state["buffers"][name].to(buffer.device)
        self.changing.load_state_dict(state["weights"])
        self._total = state["total"]
