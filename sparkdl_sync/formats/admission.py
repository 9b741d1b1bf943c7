"""Decides which classes and functions a stored file may name, and what it may do with them.

A name proves nothing, since a module holds all that it imports. So each thing goes by the module that defines it.
"""

from __future__ import annotations

import enum
import importlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import library_objects
from sparkdl_sync.formats.library_objects import FUNCTIONS

# These only compute. Other parts of torch, such as fx, jit and package, turn what they are given into code.
_HARMLESS = (
    *FUNCTIONS,
    "torch.nn.modules",
    "torch.nn.parameter",
    "torch.nn.parallel.data_parallel",
    "torch.nn.utils",
    "torch.optim",
    "torch.ao.nn",
    "torch.ao.quantization.fake_quantize",
    "torch.ao.quantization.observer",
    "torch.ao.quantization.stubs",
    "torchvision.models",
    "torchvision.ops",
    "torchvision.transforms",
)
_TRACES_CODE = ("torchvision.models.feature_extraction",)
# A model of timm's keeps the classes of its layers.
_LAYERS = ("timm.layers", "timm.models")
# Spark and an editable install put these outside site-packages.
_LIBRARIES = {*sys.stdlib_module_names, "sparkdl_sync", "pyspark", "py4j", "torch", "torchvision"}


def find(module: str, name: str) -> Any:
    """Look a name up. Importing runs code, so only the layers of known libraries are imported for it."""
    module = "builtins" if module == "__builtin__" else module
    if _is_within(module, _HARMLESS) or library_objects.IMPORTABLE.fullmatch(module):
        importlib.import_module(module)
    if not hasattr(sys.modules.get(module), name):
        raise UsageError(f"The stored model uses {module}.{name}. Import or define that first, and load it again.")
    return getattr(sys.modules[module], name)


def may_be_named(found: Any) -> bool:
    """Tell whether a pickle may name this, as the class of an object or as a layer's function."""
    if any(found is rebuilder for rebuilder in library_objects.REBUILDERS):
        return True
    if not isinstance(found, type):
        return isinstance(found, types.FunctionType | types.BuiltinFunctionType) and found.__module__ in FUNCTIONS
    if not issubclass(found, nn.Module):
        return issubclass(found, enum.Enum) or _is_harmless(found) or library_objects.holds_settings(found)
    modules = [base for base in found.__mro__ if issubclass(base, nn.Module)]
    return all(_is_harmless(base) for base in modules if _is_within(base.__module__, ("torch", "torchvision")))


def may_be_called(found: Any) -> bool:
    """Tell whether we may call this later, as a model's factory, a loss or a transform."""
    return isinstance(found, type | types.FunctionType) and (_is_harmless(found) or _is_users(found))


class Rehearsal:
    """Stands in for what a pickle names, so that loading it shows what it would do and runs nothing.

    An object is stored as its class and its state. So a pickle has no reason to call a function or a constructor, and
    a library's constructor may fetch and run anything. Nor may it leave such a class where a model would call it.
    """

    def __init__(self) -> None:
        self._states: list[Any] = []
        self._never_kept: list[type] = []

    def stand_in(self, found: Any) -> type:
        """Give an inert class to admit in place of `found`."""
        states = self._states
        is_class = isinstance(found, type)
        is_enum = is_class and issubclass(found, enum.Enum)
        is_stored_as_a_call = found in library_objects.REBUILDERS or (
            is_class and (found.__reduce__ is not object.__reduce__ or found.__reduce_ex__ is not object.__reduce_ex__)
        )

        class StandIn:
            def __new__(cls, *arguments: Any) -> StandIn:
                states.append(arguments)
                return super().__new__(cls)

            def __init__(self, *arguments: Any) -> None:
                if not is_stored_as_a_call:
                    raise UsageError(f"The stored model calls {_name(found)}, so it is not loaded.")

            def __setstate__(self, state: Any) -> None:
                if is_enum:  # A member is shared by the whole process.
                    raise UsageError(f"The stored model changes {_name(found)}, so it is not loaded.")
                states.append(state)

        StandIn.__qualname__ = _name(found)
        if not (_is_harmless(found) or _is_users(found) or _is_within(found.__module__, _LAYERS)):
            self._never_kept.append(StandIn)
        return StandIn

    def check(self, loaded: Any) -> None:
        """Refuse what was loaded with the stand-ins, if it holds a library's class as a value, or would fetch code."""
        for value in _contents([loaded, self._states]):
            if isinstance(value, type) and value in self._never_kept:
                raise UsageError(f"The stored model could call {value.__qualname__}, so it is not loaded.")
            if isinstance(value, Mapping):
                library_objects.require_no_fetching(value)


def _contents(root: Any) -> Iterator[Any]:
    seen = set()
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, Mapping):
            waiting += [*value, *value.values()]
        elif isinstance(value, list | tuple | set):
            waiting += value
        if not isinstance(value, type):
            waiting += getattr(value, "__dict__", {}).values()


def _is_harmless(found: Any) -> bool:
    return _is_within(found.__module__, _HARMLESS) and not _is_within(found.__module__, _TRACES_CODE)


def _is_users(found: Any) -> bool:
    package = str(found.__module__).partition(".")[0]
    if package == "__main__":
        return True
    file = getattr(sys.modules.get(found.__module__), "__file__", None)
    return file is not None and "-packages" not in file and package not in _LIBRARIES


def _is_within(module: str | None, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _name(found: Any) -> str:
    return f"{found.__module__}.{found.__name__}"
