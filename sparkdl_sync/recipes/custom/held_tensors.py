"""Moves the tensors and modules that a user's loss or step holds to the worker's device.

The user cannot do that beforehand, because the trial runs on the driver's CPU.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn


def on_device(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Copy a callable with all that it holds or names, and with its tensors on a device.

    It is a copy because a transform or a metric, which stay on the CPU, may name the same tensors.
    """
    if device.type == "cpu":
        return function
    pickled = io.BytesIO()
    with contextlib.ExitStack() as registrations:
        finder = _Finder(pickled, registrations)
        try:
            finder.dump(function)
        except (TypeError, pickle.PicklingError):  # It came by its name, and names something like a lock.
            return function.to(device) if isinstance(function, nn.Module) else function
    if not finder.tensors:
        return function
    moved = {key: _moved(tensor, device) for key, tensor in finder.tensors.items()}
    pickled.seek(0)
    copied: Callable[..., Any] = _Filler(pickled, moved).load()
    return copied


class _Finder(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles all but the tensors, which it collects."""

    def __init__(self, file: io.BytesIO, registrations: contextlib.ExitStack) -> None:
        super().__init__(file)
        self.tensors: dict[int, Tensor] = {}
        self._registrations = registrations

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
            return id(value)
        if isinstance(value, (FunctionType, type)) and (home := sys.modules.get(value.__module__)):
            self._look_into(home)
        return None

    def _look_into(self, home: ModuleType) -> None:
        """Code from a file that can be imported is pickled by name, which would hide the file's own tensors."""
        is_installed = "-packages" in (getattr(home, "__file__", None) or "")
        if is_installed or home.__name__ in cloudpickle.list_registry_pickle_by_value():
            return
        if any(issubclass(type(value), (Tensor, nn.Module)) for value in vars(home).values()):
            cloudpickle.register_pickle_by_value(home)
            self._registrations.callback(cloudpickle.unregister_pickle_by_value, home)


class _Filler(pickle.Unpickler):
    """Reads what a `_Finder` of this process has just written, and never a stored file."""

    def __init__(self, file: io.BytesIO, tensors: dict[int, Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, key: int) -> Tensor:
        return self._tensors[key]


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    moved = tensor.detach().to(device).requires_grad_(tensor.requires_grad)
    return nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved
