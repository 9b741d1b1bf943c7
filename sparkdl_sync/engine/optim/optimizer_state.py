"""Saves and restores any optimizer through its own `state_dict` and `load_state_dict`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sparkdl_sync.engine import nests
from sparkdl_sync.engine.deferred import real
from sparkdl_sync.torch_private import map_tensors


class OptimizerState:
    """Adds the parameters' names to an optimizer's state, and loads it back with the types that it had.

    It loads the state only of the parameters that this worker `updates`.
    """

    def __init__(
        self,
        optimizer: Any,
        parameters: Iterable[tuple[str, Tensor]],
        updates: Callable[[Tensor], bool] = lambda _: True,
    ) -> None:
        self._updates = updates
        self._optimizer = optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        names = {parameter: name for name, parameter in parameters}
        self._names = [names.get(parameter, f"#{index}") for index, parameter in enumerate(self._parameters)]

    def state_dict(self) -> dict[str, Any]:
        """Give the optimizer's own state dict, and the names of the parameters that it numbers."""
        return {"state_dict": self._optimizer.state_dict(), "parameters": self._names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load what `state_dict` gave into a new optimizer, which keeps its own groups if the state has none."""
        saved = state["state_dict"]
        if "param_groups" not in saved or "state" not in saved:  # The optimizer has a format of its own.
            self._optimizer.load_state_dict(map_tensors(real, saved))
            return
        saved["param_groups"] = saved["param_groups"] or self._optimizer.state_dict()["param_groups"]
        # torch pairs parameters by position, and a group that was made from a set has another order in each process.
        index_of_name = {name: index for index, name in enumerate(state["parameters"])}
        indices = {p: index_of_name[name] for p, name in zip(self._parameters, self._names, strict=True)}
        for old, new in zip(saved["param_groups"], self._optimizer.param_groups, strict=True):
            old["params"] = [indices[parameter] for parameter in new["params"]]
            # A function among the settings is the same in the new optimizer.
            old.update({key: new.get(key) for key, value in old.items() if isinstance(value, nests.Unstored)})
        of_others = {index for parameter, index in indices.items() if not self._updates(parameter)}
        saved["state"] = {index: own for index, own in saved["state"].items() if index not in of_others}
        saved = map_tensors(real, saved)
        states = {p: saved["state"][index] for p, index in indices.items() if index in saved["state"]}
        for parameter, own in states.items():
            own.update({key: _laid_out(value, parameter) for key, value in own.items()})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
            self._optimizer.load_state_dict(saved)
        for parameter, own in states.items():
            _undo_casts(self._optimizer.state.get(parameter, {}), own)


def _laid_out(value: Any, parameter: Tensor) -> Any:
    """Give a moment its parameter's memory layout. Another would run other kernels, which can round differently."""
    if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value


def _undo_casts(loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """Restore the types of a parameter's state. torch casts all but the step to the parameter's, and garbles text."""
    for key, value in saved.items():
        if isinstance(value, str):
            loaded[key] = value
        elif key != "step" and isinstance(value, Tensor) and isinstance(loaded.get(key), Tensor):
            loaded[key] = loaded[key] if loaded[key].dtype == value.dtype else value.to(loaded[key].device)
