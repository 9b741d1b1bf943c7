"""Saves and restores an optimizer through its own `state_dict` and `load_state_dict`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparkdl_sync.engine import nests

Named = Iterable[tuple[str, Tensor]]
_PREFIX = "optimizer"


def save(optimizer: Any, parameters: Named) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Give copies of the optimizer's tensors, and the rest of its state in JSON's types."""
    tensors: dict[str, Tensor] = {}
    described = nests.pack(optimizer.state_dict(), _PREFIX, tensors)
    return tensors, {"state_dict": described, "parameters": _names(optimizer, parameters)}


def restore(optimizer: Any, parameters: Named, tensors: Mapping[str, Tensor], values: dict[str, Any]) -> None:
    """Load what `save` gave into a new optimizer."""
    state_dict = nests.unpack(values["state_dict"], tensors, _owned(optimizer)[0].device)
    _load(optimizer, _names(optimizer, parameters), state_dict, values["parameters"])


def restore_version_1(
    optimizer: Any, parameters: Named, tensors: Mapping[str, Tensor], numbers: Mapping[str, float]
) -> None:
    """Load a checkpoint of format 1, which kept each parameter's state under its name, and nothing of the groups."""
    names = _names(optimizer, parameters)
    indices = {name: index for index, name in enumerate(names)}
    own = {path.removeprefix(f"{_PREFIX}/"): value for path, value in tensors.items() if path.startswith(f"{_PREFIX}/")}
    state_dict = optimizer.state_dict()
    for path, value in {**own, **numbers}.items():
        name, _, key = path.rpartition("/")
        state_dict["state"].setdefault(indices[name], {})[key] = value
    _load(optimizer, names, state_dict, names)


def _load(optimizer: Any, names: list[str], state_dict: dict[str, Any], saved_names: list[str]) -> None:
    if "param_groups" not in state_dict or "state" not in state_dict:  # The optimizer has a format of its own.
        optimizer.load_state_dict(state_dict)
        return
    # torch pairs parameters by position, and a group that was made from a set has another order in each process.
    saved_indices = {name: index for index, name in enumerate(saved_names)}
    indices = dict(zip(_owned(optimizer), (saved_indices[name] for name in names), strict=True))
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        saved["params"] = [indices[parameter] for parameter in group["params"]]
        # A function among the settings is the same in the new optimizer.
        saved.update({key: group.get(key) for key, value in saved.items() if isinstance(value, nests.Unstored)})
    states = {p: state_dict["state"][index] for p, index in indices.items() if index in state_dict["state"]}
    for parameter, state in states.items():
        state.update({key: _laid_out(value, parameter) for key, value in state.items()})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
        optimizer.load_state_dict(state_dict)
    for parameter, state in states.items():
        _undo_casts(optimizer.state.get(parameter, {}), state)


def _laid_out(value: Any, parameter: Tensor) -> Any:
    """Give a moment its parameter's memory layout. Another would run other kernels, which can round differently."""
    if isinstance(value, Tensor) and value.ndim > 1 and value.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value


def _undo_casts(loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """Restore the types of a parameter's state. torch casts all but the step to the parameter's, and garbles text."""
    for key, value in saved.items():
        if isinstance(value, str):
            loaded[key] = value
        elif key != "step" and isinstance(value, Tensor) and isinstance(loaded.get(key), Tensor):
            loaded[key] = loaded[key] if loaded[key].dtype == value.dtype else value.to(loaded[key].device)


def _owned(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names(optimizer: Any, parameters: Named) -> list[str]:
    """Name the optimizer's parameters, in the order in which its state dict numbers them."""
    names = {parameter: name for name, parameter in parameters}
    return [names.get(parameter, f"#{index}") for index, parameter in enumerate(_owned(optimizer))]
