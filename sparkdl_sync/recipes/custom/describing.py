"""Describes a user's objects by their code and the values that it uses, in a way that holds in another process.

A user's own functions are followed through all that they name. An installed library's count only by their names.
A value that may hold text is known only by a digest.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import inspect
import numbers
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkdl_sync.recipes.custom.bytecode import read_code
from sparkdl_sync.runs.definition import SAMPLED_VALUES, Definition, TensorSummary, digest
from sparkdl_sync.torch_private import hooks_of, members_of

_LONGEST_TEXT = 60
_DEEPEST_NEST = 8
_SEQUENCES = (list, tuple, deque)
_MODULES_OWN = {*vars(nn.Module()), "_compiled_call_impl"}
# What these do is seen in the object that they leave, or has no bearing on the result.
_NOT_IN_TRAINING = {"__init__", "__post_init__", "__repr__", "__str__", "__annotate_func__", "extra_repr"}


def describe(model: nn.Module, others: Mapping[str, Any]) -> Definition:
    """Describe a model, its weights, and the other things that train it, each under its argument's name."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    walk = _Walk(weights=set(tensors.values()))
    walk.through({"model": model, **others})
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    walk.values["the frozen parameters"] = _shortened(repr(frozen))
    weights = {name: _summary(tensor) for name, tensor in tensors.items() if _has_values(tensor)}
    return Definition(code=walk.code, values=walk.values, weights=weights)


class _Walk:
    """Visits each object once, breadth first.

    A method, or a field of a configuration, waits until some code names it. So `args.workers` is no part of a run
    whose model keeps `args` for its `args.width`.
    """

    def __init__(self, weights: set[Tensor]) -> None:
        self.code: dict[str, str] = {}
        self.values: dict[str, str | None] = {}
        self._weights = weights
        self._seen: dict[int, Any] = {}  # The objects are kept, so that no id is used twice.
        self._words: set[str] = set()
        self._queue: deque[tuple[str, Any]] = deque()
        self._waiting: list[tuple[str, str, Any]] = []  # a word, a path and a value
        self._dicts: list[tuple[str, Mapping[Any, Any]]] = []

    def through(self, roots: Mapping[str, Any]) -> None:
        self._queue.extend(roots.items())
        while True:
            self._queue.extend((path, value) for word, path, value in self._waiting if word in self._words)
            self._waiting = [entry for entry in self._waiting if entry[0] not in self._words]
            if not self._queue and not self._dicts:
                return
            if not self._queue:
                self._visit_dict(*self._dicts.pop(0))
            while self._queue:
                self._visit(*self._queue.popleft())

    def _visit(self, path: str, value: Any) -> None:
        while path in self.values:  # Two classes may have one name.
            path += "'"
        if isinstance(value, Tensor) and value in self._weights:
            self.values[path] = "weights"
            return
        text = None if isinstance(value, Mapping) else _plain_text(value, _DEEPEST_NEST)
        self.values[path] = _stored(text, value) if text else _shortened(_kind_of(value))
        if text is not None or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._visit_function(path, value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, Mapping):
            self._dicts.append((path, value))
        elif isinstance(value, _SEQUENCES):
            self._queue.extend((f"{path}[{index}]", item) for index, item in enumerate(value))
        elif isinstance(value, functools.partial):
            self._queue.extend([(f"{path}.func", value.func), (f"{path}.args", value.args)])
            self._queue.append((f"{path}.keywords", sorted(value.keywords.items())))
        elif isinstance(value, MethodType):
            self._queue.extend([(f"{path}.function", value.__func__), (f"{path}.self", value.__self__)])
        elif not (isinstance(value, ModuleType) and _is_library(value.__name__)):
            self._visit_object(path, value)

    def _visit_function(self, path: str, function: FunctionType) -> None:
        if _is_library(function.__globals__.get("__name__")):
            if hasattr(function, "__wrapped__"):  # A library's decorator may stand around a user's function.
                self._queue.append((f"{path} (decorated)", function.__wrapped__))
            return
        code = read_code(function.__code__)
        self.code[path] = code.digest
        self._words |= code.words
        outer = function.__globals__ | dict(_closure(function))
        self._queue.extend((f"{name} in {path}", outer[name]) for name in code.outer_names if name in outer)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._queue.append((f"the defaults of {path}", defaults))

    def _visit_class(self, kind: type) -> None:
        libraries = [base for base in kind.__mro__ if _is_library(base.__module__)]
        for base in (base for base in kind.__mro__ if base not in libraries):
            for name, member in vars(base).items():
                function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                path = f"{base.__name__}.{name}"
                # Python calls a special method, and a library calls one that it defines too.
                is_called = name.startswith("__") or any(name in vars(library) for library in libraries)
                if not is_called:
                    self._waiting.append((name, path, function))
                elif inspect.isfunction(function) and name not in _NOT_IN_TRAINING:
                    self._queue.append((path, function))
        self._queue.append((f"the bases of {kind.__name__}", [base.__name__ for base in libraries[:1]]))

    def _visit_object(self, path: str, thing: Any) -> None:
        is_users = not _is_library(type(thing).__module__)
        if is_users:
            self._queue.append((f"the class of {path}", type(thing)))
        attributes = dict(getattr(thing, "__dict__", {}))
        if isinstance(thing, nn.Module):
            members = members_of(thing)
            self._queue.extend([(f"the members of {path}", list(members)), (f"the hooks of {path}", hooks_of(thing))])
            self._queue.extend((f"{path}.{name}", member) for name, member in members.items())
            attributes = {name: value for name, value in attributes.items() if name not in _MODULES_OWN}
        for name, value in attributes.items():
            # We do not read a library's code, so all of its callable's public attributes count.
            is_inherited = isinstance(thing, nn.Module) and type(thing).__bases__ != (nn.Module,)
            if (is_inherited or (callable(thing) and not is_users)) and not name.startswith("_"):
                self._queue.append((f"{path}.{name}", value))
            else:
                self._waiting.append((name, f"{path}.{name}", value))

    def _visit_dict(self, path: str, mapping: Mapping[Any, Any]) -> None:
        """Take a dict whose keys the code names for a configuration. Any other counts whole."""
        if any(key in self._words for key in mapping):
            self._waiting += [(key, f"{path}[{key!r}]", item) for key, item in mapping.items() if isinstance(key, str)]
        elif text := _plain_text(mapping, _DEEPEST_NEST):
            self.values[f"the items of {path}"] = _stored(text, mapping)
        else:
            keys = [_plain_text(key, _DEEPEST_NEST) or index for index, key in enumerate(mapping)]
            self._queue.append((f"the keys of {path}", sorted(map(str, keys))))
            self._queue.extend((f"{path}[{key}]", item) for key, item in zip(keys, mapping.values(), strict=True))


def _closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents


def _is_library(module: str | None) -> bool:
    if module is None or module == "__main__":
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = any(part in ("site-packages", "dist-packages") for part in PurePath(file).parts)
    return is_installed or module.partition(".")[0] in {*sys.stdlib_module_names, "sparkdl_sync", "torch"}


def _kind_of(value: Any) -> str:
    """Name a value without the place where it was defined."""
    if isinstance(value, ModuleType):
        return value.__name__ if _is_library(value.__name__) else "a module"
    if isinstance(value, FunctionType) and not _is_library(value.__globals__.get("__name__")):
        return "a function"
    if isinstance(value, _SEQUENCES):
        return f"a list of {len(value)}"
    named = inspect.isroutine(value) or isinstance(value, (type, np.ufunc))
    return str(value.__name__ if named else type(value).__name__)


def _plain_text(value: Any, depth: int) -> str | None:
    """Give the text of a value that holds no code or objects, and None for any other."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return f"{float(value):.7g}"  # A mean that Spark computed may differ in its last digits.
    if value is None or isinstance(value, (numbers.Number, np.generic, PurePath, range, slice, torch.dtype)):
        return str(value)
    if isinstance(value, (str, bytes)):
        return ascii(value)
    if isinstance(value, np.ndarray):
        return _plain_text(torch.tensor(value.copy()) if value.dtype.kind in "bif" else value.tolist(), depth)
    if isinstance(value, Tensor):
        return _tensor_text(value) if _has_values(value) else "a tensor"
    if depth and isinstance(value, (*_SEQUENCES, set, frozenset, Mapping)):
        texts = []
        for item in value.items() if isinstance(value, Mapping) else value:
            if (text := _plain_text(item, depth - 1)) is None:
                return None
            texts.append(text)
        return f"[{', '.join(texts if isinstance(value, _SEQUENCES) else sorted(texts))}]"
    return None


def _stored(text: str, value: Any) -> str:
    """Give what a run keeps of a plain value and its text."""
    return _shortened(text) if _is_numeric(value) else digest(_shortened(text))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, (*_SEQUENCES, set, frozenset, Mapping)):
        return all(map(_is_numeric, value.items() if isinstance(value, Mapping) else value))
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biuf"
    return value is None or isinstance(value, (numbers.Number, Tensor, torch.dtype, range))


def _tensor_text(tensor: Tensor) -> str:
    if tensor.numel() <= SAMPLED_VALUES:
        return str(_plain_text(tensor.tolist(), _DEEPEST_NEST))
    return f"a tensor of {list(tensor.shape)} #{_digest(tensor)}"


def _has_values(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_complex()
    return is_dense and not nn.parameter.is_lazy(tensor) and tensor.numel() > 0


def _summary(tensor: Tensor) -> TensorSummary:
    values = tensor.detach().flatten().float().nan_to_num(0, 0, 0)
    sample = values[:: max(1, len(values) // SAMPLED_VALUES)][:SAMPLED_VALUES]
    std, mean = torch.std_mean(values.clamp(-1e15, 1e15), correction=0)
    return TensorSummary(
        digest=_digest(tensor), size=len(values), mean=mean.item(), std=std.item(), sample=sample.tolist()
    )


def _digest(tensor: Tensor) -> str:
    values = tensor.detach().cpu()
    values = values.float() if values.is_floating_point() else values
    return hashlib.sha256(values.contiguous().view(-1).numpy().data).hexdigest()[:16]


def _shortened(text: str) -> str:
    """Keep a text short, and still let it change whenever any part of it does."""
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[: _LONGEST_TEXT // 2]}... #{hashlib.sha256(ascii(text).encode()).hexdigest()[:12]}"
