"""Stores a user's modules and functions by the names of their classes, and never as code.

Loading goes through torch's restricted unpickler. It admits modules, torchvision's transforms and
torch's optimizers and functions, and a user's class only if it is a module that is already imported.
"""

from __future__ import annotations

import enum
import functools
import importlib
import io
import sys
import types
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sparkdl_sync.errors import UsageError

_TORCH = ("torch.nn.", "torch.optim.", "torchvision.transforms.", "torchvision.models.", "torchvision.ops.")
_FUNCTIONS = ("torch.nn.functional", "torch._C._nn")


@dataclass(frozen=True)
class _Reference:
    module: str
    name: str


def dumps(objects: dict[str, Any]) -> bytes:
    """Serialise some objects. It raises UsageError for what could not be loaded again."""
    buffer = io.BytesIO()
    try:
        torch.save({key: _referenced(value) for key, value in objects.items()}, buffer)
        loads(buffer.getvalue())
    except Exception as error:
        raise UsageError(
            f"One of {', '.join(key for key, value in objects.items() if value is not None)} cannot be stored without "
            f"storing code ({str(error).splitlines()[0][:200]}). Use modules, and functions that are defined with def "
            "at the top of a file or a cell."
        ) from None
    return buffer.getvalue()


def loads(data: bytes) -> dict[str, Any]:
    """Load what `dumps` gave. Anything that is not admitted raises UsageError."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    with torch.serialization.safe_globals([(_admitted(name), name) for name in names]):
        return {key: _resolved(value) for key, value in torch.load(io.BytesIO(data), "cpu", weights_only=True).items()}


def _admitted(path: str) -> Any:
    module, _, name = path.rpartition(".")
    found = _find(module, name)
    is_class = isinstance(found, type) and (issubclass(found, (nn.Module, enum.Enum)) or module.startswith(_TORCH))
    is_function = module in _FUNCTIONS and getattr(found, "__module__", "") in _FUNCTIONS
    if not (is_class or is_function or found in (_Reference, set, int, float, list, dict)):
        raise UsageError(f"{path} is not a torch module, so it is not loaded.")
    return found


def _find(module: str, name: str) -> Any:
    module = "builtins" if module == "__builtin__" else module
    if module.startswith(_TORCH):
        importlib.import_module(module)
    if not hasattr(sys.modules.get(module), name):
        raise UsageError(f"The stored model uses {module}.{name}. Import or define that first, and load it again.")
    return getattr(sys.modules[module], name)


def _referenced(value: Any) -> Any:
    """A function that is given as such is named, so that the unpickler can never call it."""
    if isinstance(value, dict):
        return {key: _referenced(inner) for key, inner in value.items()}
    if isinstance(value, functools.partial) and not value.args:
        return (_referenced(value.func), value.keywords)
    if isinstance(value, (types.FunctionType, type)):
        if _find(value.__module__, value.__qualname__) is not value:
            raise ValueError(f"{value.__qualname__} has been defined again since")
        return _Reference(value.__module__, value.__qualname__)
    return value


def _resolved(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _resolved(inner) for key, inner in value.items()}
    if isinstance(value, tuple):
        return functools.partial(_resolved(value[0]), **value[1])
    if not isinstance(value, _Reference):
        return value
    found = _find(value.module, value.name)
    home = getattr(sys.modules.get(getattr(found, "__module__", "")), "__file__", None) or ""
    is_library = found.__module__.partition(".")[0] in sys.stdlib_module_names or "-packages" in home
    if is_library and found.__module__ != "__main__" and not found.__module__.startswith(_TORCH):
        raise UsageError(f"{value.module}.{value.name} is neither yours nor torch's, so it is not loaded.")
    return found
