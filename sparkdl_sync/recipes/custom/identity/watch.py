"""Notes the functions that run, with their source and the numbers that they name, for branches that few rows miss."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from sparkdl_sync.recipes.custom.identity import source
from sparkdl_sync.recipes.custom.identity.plain_values import text_of


class Watch:
    """`parts` are what a user gave, by name. Of a library's code, only the settings of what is called are noted."""

    def __init__(self, model: nn.Module, parts: Mapping[str, Any]) -> None:
        self.source: dict[str, str] = {}
        self.values: dict[str, str | None] = {}
        self._weights = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._seen: dict[int, Any] = {}  # The objects are kept, so that no id is used twice.
        self._names: dict[int, str] = {}
        for name, part in {"model": model, **parts}.items():
            self._names[id(getattr(part, "__code__", part))] = name
            if isinstance(part, nn.Module):
                self._names |= {id(module): path for path, module in part.named_modules(prefix=name)}
            if isinstance(part, functools.partial):
                self._note_settings(name, part.keywords)

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        before = sys.getprofile()
        sys.setprofile(self._see)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)

    def _see(self, frame: FrameType, event: str, _: Any) -> None:
        if event != "call":
            return
        code = frame.f_code
        module = frame.f_globals.get("__name__")
        if not _is_library(module):
            self._read(code, frame.f_globals, frame.f_locals)
        elif code.co_name in ("forward", "__call__") and not str(module).startswith("sparkdl_sync."):
            called = frame.f_locals.get("self")
            is_part = isinstance(called, nn.Module) or id(called) in self._names
            if is_part and _is_library(type(called).__module__) and self._is_new(called):
                buffers = dict(called.named_buffers(recurse=False)) if isinstance(called, nn.Module) else {}
                name = self._names.get(id(called), type(called).__name__)
                self._note_settings(name, getattr(called, "__dict__", {}) | buffers)

    def _is_new(self, thing: Any) -> bool:
        is_new = id(thing) not in self._seen
        self._seen[id(thing)] = thing
        return is_new

    def _note_settings(self, owner: str, settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            if not name.startswith("_") and name != "training":
                self._note(f"{owner}.{name}", value)

    def _note(self, name: str, value: Any) -> None:
        is_weight = id(value) in self._weights or (isinstance(value, Tensor) and value.requires_grad)
        if not is_weight and (text := text_of(value)):
            self.values.setdefault(name, text)

    def _read(self, code: CodeType, outer: Mapping[str, Any], inner: Mapping[str, Any]) -> None:
        """Note a user's function. `outer` has its globals, and `inner` its closure and any `self`."""
        name = self._names.get(id(code), code.co_qualname.rpartition("<locals>.")[2])
        if not self._is_new(code) or "<" in name or (function := source.find(code)) is None:
            return
        held = {each: inner[each] for each in (*code.co_freevars, "self") if each in inner}
        own = dict.fromkeys((*code.co_varnames, *code.co_cellvars))
        scope = ChainMap(held, own, dict(outer), vars(builtins))
        self.source.setdefault(name, source.digest_of(function, lambda each: _library_name(scope.get(each))))
        for chain in source.chains(function):
            expression, value = _followed(chain, scope)
            self._note(f"{expression} in {name}", list(value.values()) if type(value) is dict else value)
            named = getattr(value, "__func__", value)
            if inspect.isfunction(named) and not _is_library(named.__globals__.get("__name__")):
                with contextlib.suppress(ValueError):  # A variable of its closure has no value yet.
                    closure = inspect.getclosurevars(named).nonlocals
                    self._read(named.__code__, named.__globals__, {**closure, "self": getattr(value, "__self__", None)})


def _followed(chain: source.Chain, scope: Mapping[str, Any]) -> tuple[str, Any]:
    """Look up as much of an expression as leads to numbers, and give that part with its value."""
    expression = ast.unparse(chain[0])
    value = scope.get(expression)
    for part in chain[1:]:
        if value is None or isinstance(value, Tensor) or text_of(value):
            break
        try:
            value = getattr(value, part.attr) if isinstance(part, ast.Attribute) else _item(value, part)
        except Exception:  # A property may raise anything.
            value = None
        expression = ast.unparse(part)
    return expression, value


def _item(container: Any, part: Any) -> Any:
    """Looking a key up would add it to a defaultdict."""
    key = part.slice.value
    return container.get(key) if isinstance(container, Mapping) else container[key]


def _library_name(value: Any) -> str | None:
    is_named = inspect.isroutine(value) or isinstance(value, type)
    return value.__name__ if is_named and _is_library(getattr(value, "__module__", None) or "builtins") else None


@functools.cache
def _is_library(module: str | None) -> bool:
    if module is None or module == "__main__":
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = any(part in ("site-packages", "dist-packages") for part in PurePath(file).parts)
    return is_installed or module.partition(".")[0] in {*sys.stdlib_module_names, "sparkdl_sync", "torch"}
