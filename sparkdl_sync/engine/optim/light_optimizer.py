"""The base of the optimizers that this package implements itself."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


class LightOptimizer:
    """Has as much of torch.optim.Optimizer as GradScaler and checkpoints use, and the same form of state dict.

    torch's class imports the compiler when it is made, which doubles the time that a worker takes to start,
    and so the cost of every fault.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.param_groups = groups
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)

    def state_dict(self) -> dict[str, Any]:
        """Give the state as torch's optimizers do, with parameters by their numbers."""
        parameters = itertools.chain.from_iterable(group["params"] for group in self.param_groups)
        indices = {parameter: index for index, parameter in enumerate(parameters)}
        groups = [group | {"params": [indices[p] for p in group["params"]]} for group in self.param_groups]
        return {"state": {indices[p]: state for p, state in self.state.items()}, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the state that `state_dict` gave."""
        self.state.clear()
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(saved, params=group["params"])
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                for key, value in state_dict["state"].get(index, {}).items():
                    self.state[parameter][key] = value.to(parameter.device) if isinstance(value, Tensor) else value

    def _moments(self, weights: list[Tensor], name: str) -> list[Any]:
        """Give one part of each parameter's state, which starts at zero."""
        for tensor in weights:
            if name not in self.state[tensor]:
                self.state[tensor][name] = torch.zeros_like(tensor)
        return [self.state[tensor][name] for tensor in weights]
