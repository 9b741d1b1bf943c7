"""Stores nested dicts, lists and tensors as JSON and a flat dict of tensors, so that nothing is pickled."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkdl_sync.engine.deferred import Deferred, held, real

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class Unstored:
    """Stands for a value of a kind that cannot be stored, such as a function."""


def snapshot(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU, in the layout that safetensors takes."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def pack(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Describe a value in JSON's types, and add the tensors that this worker keeps to `tensors`, named from `path`."""
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        kind = "numpy array" if isinstance(value, np.ndarray) else "numpy number"
        return {kind: pack(torch.from_numpy(np.array(value)), path, tensors)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Tensor):
        while path in tensors:  # The keys 0 and "0" give the same path.
            path += "'"
        if (own := held(value)) is not None:
            tensors[path] = own.detach()
        return {"tensor": path, "on_cpu": value.is_cpu}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, Mapping):
        pairs = [[pack(key, path, tensors), pack(item, f"{path}/{key}", tensors)] for key, item in value.items()]
        return {"dict": pairs}
    if isinstance(value, deque):
        return {"deque": pack(list(value), path, tensors), "maxlen": value.maxlen}
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {kind: [pack(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]}
    return {"unstored": type(value).__name__}


def unpack(described: Any, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    """Rebuild what `pack` described. A tensor that was not on the CPU goes to `device`. A deferred one stays so."""

    def inner(part: Any) -> Any:
        return unpack(part, tensors, device)

    match described:
        case {"tensor": name, "on_cpu": on_cpu}:
            stored = tensors[name]
            target = torch.device("cpu") if on_cpu else device
            return stored.bound_for(target) if isinstance(stored, Deferred) else stored.to(target, copy=True)
        case {"numpy array": tensor}:
            return real(inner(tensor)).numpy()
        case {"numpy number": tensor}:
            return real(inner(tensor)).numpy()[()]
        case {"dtype": name}:
            return getattr(torch, name)
        case {"dict": pairs}:
            return {inner(key): inner(item) for key, item in pairs}
        case {"deque": items, "maxlen": maxlen}:
            return deque(inner(items), maxlen)
        case {"unstored": _}:
            return Unstored()
        case dict():
            ((kind, items),) = described.items()
            return _COLLECTIONS[kind](map(inner, items))
        case _:
            return described


def merged(first: Any, second: Any) -> Any:
    """Join two workers' descriptions of one value, whose dicts may each have entries that the other lacks."""
    match first, second:
        case {"dict": ours}, {"dict": theirs}:
            pairs = {repr(key): [key, item] for key, item in ours}
            for key, item in theirs:
                pairs[repr(key)] = [key, merged(pairs[repr(key)][1], item) if repr(key) in pairs else item]
            return {"dict": list(pairs.values())}
        case _:
            return first
