"""Stores a user's modules and functions by the names of their classes, and never as code.

Loading goes through torch's restricted unpickler, which is given only what `admission` allows.
"""

from __future__ import annotations

import functools
import threading
import types
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import torch

from sparkdl_sync.errors import UsageError, first_line
from sparkdl_sync.formats import admission, library_objects
from sparkdl_sync.formats.migrations.objects import RENAMED

# torch keeps one list of admitted names for the whole process.
_unpickling = threading.Lock()


@dataclass(frozen=True)
class _Reference:
    module: str
    name: str


_PLAIN = (_Reference, set, int, float, list, dict)


def dumps(objects: dict[str, Any]) -> bytes:
    """Serialise some objects. It raises UsageError for what could not be loaded again."""
    buffer = BytesIO()
    try:
        torch.save({key: _referenced(value) for key, value in objects.items()}, buffer, library_objects)
        loads(buffer.getvalue())
    except Exception as error:
        raise UsageError(
            f"One of {', '.join(key for key, value in objects.items() if value is not None)} cannot be stored without "
            f"storing code ({first_line(error)[:200]}). Use modules, and functions that are defined with def "
            "at the top of a file or a cell."
        ) from None
    return buffer.getvalue()


def loads(data: bytes) -> dict[str, Any]:
    """Load what `dumps` gave. Anything that is not admitted raises UsageError."""
    try:
        with _unpickling:
            return {key: _resolved(value) for key, value in _checked(data).items()}
    except UsageError:
        raise
    except Exception as error:  # A damaged pickle raises many types.
        reason = " ".join(str(error.__context__ or error).split())[:200]
        raise UsageError(
            f"The stored model is not loaded ({reason}). Restore it from a copy, or give it: sds.load(run, model=...)."
        ) from None


def _checked(data: bytes) -> Any:
    """Unpickle a file, once a rehearsal has shown that to be safe."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(BytesIO(data))
    admitted = {name: _admitted(name) for name in names}
    rehearsal = admission.Rehearsal()
    stand_ins = {name: rehearsal.stand_in(found) for name, found in admitted.items() if not _is_data(found)}
    rehearsal.check(_unpickled(data, admitted | stand_ins))
    return _unpickled(data, admitted)


def _unpickled(data: bytes, admitted: dict[str, Any]) -> Any:
    with torch.serialization.safe_globals([(found, name) for name, found in admitted.items()]):
        return torch.load(BytesIO(data), "cpu", weights_only=True)


def _admitted(path: str) -> Any:
    module, _, name = RENAMED.get(path, path).rpartition(".")
    found = admission.find(module, name)
    if not (admission.may_be_named(found) or any(found is plain for plain in _PLAIN)):
        raise UsageError(f"{path} is not a torch module that only computes, so it is not loaded.")
    return found


def _is_data(found: Any) -> bool:
    return found in _PLAIN or (isinstance(found, type) and issubclass(found, torch.Tensor))


def _referenced(value: Any) -> Any:
    """A function that is given as such is named, so that the unpickler can never call it."""
    if isinstance(value, dict):
        return {key: _referenced(inner) for key, inner in value.items()}
    if isinstance(value, functools.partial) and not value.args:
        return (_referenced(value.func), value.keywords)
    if isinstance(value, (types.FunctionType, type)):
        if admission.find(value.__module__, value.__qualname__) is not value:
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
    found = admission.find(value.module, value.name)
    if not admission.may_be_called(found):
        raise UsageError(f"{value.module}.{value.name} is neither yours nor torch's, so it is not loaded.")
    return found
