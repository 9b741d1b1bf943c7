"""Gives the text under which numbers and arrays are compared. Stored runs depend on it."""

from __future__ import annotations

import hashlib
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkdl_sync.runs.definition import SAMPLED_VALUES

_LONGEST_TEXT = 60
_DEEPEST_NEST = 4


def text_of(value: Any) -> str | None:
    """Describe a value that holds only numbers, and give None for any other."""
    text = _whole_text(value, _DEEPEST_NEST)
    return text and shortened(text)


def shortened(text: str) -> str:
    """Keep a text short, and still let it change whenever any part of it does."""
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[: _LONGEST_TEXT // 2]}... #{hashlib.sha256(ascii(text).encode()).hexdigest()[:12]}"


def has_values(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_complex()
    return is_dense and not nn.parameter.is_lazy(tensor) and tensor.numel() > 0


def digest_of(tensor: Tensor) -> str:
    values = tensor.detach().cpu()
    values = values.float() if values.is_floating_point() else values
    return hashlib.sha256(values.contiguous().view(-1).numpy().data).hexdigest()[:16]


def _whole_text(value: Any, depth: int) -> str | None:
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return f"{float(value):.7g}"  # A mean that Spark computed may differ in its last digits.
    if isinstance(value, numbers.Number):
        return str(value)
    if isinstance(value, Tensor) and has_values(value):
        is_small = value.numel() <= SAMPLED_VALUES
        return (
            _whole_text(value.tolist(), value.ndim)
            if is_small
            else f"a tensor of {list(value.shape)} #{digest_of(value)}"
        )
    if isinstance(value, np.ndarray):
        return _whole_text(torch.tensor(value.copy()), depth) if value.dtype.kind in "bif" else None
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
        return _whole_text(value.to_numpy(), depth)
    if depth and isinstance(value, (list, tuple)):
        texts = [_whole_text(item, depth - 1) for item in value]
        return f"[{', '.join(map(str, texts))}]" if all(texts) else None
    return None
