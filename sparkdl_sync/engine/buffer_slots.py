"""Keeps track of a model's buffers when its forward pass assigns new tensors to them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn


class BufferSlots:
    """Remembers the tensor that each module holds under each of its buffers' names."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [
            (module, name, buffer)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        ]
        self.buffers = [buffer for _, _, buffer in self._slots]

    def reclaim(self) -> None:
        """Turn each assignment, as in `self.mean = 0.9 * self.mean + x`, into a write to the remembered tensor."""
        for module, name, buffer in self._slots:
            current = getattr(module, name)
            if current is not buffer and current is not None and current.shape == buffer.shape:
                if not buffer.is_contiguous():  # An expanded tensor cannot be copied into.
                    buffer.data = buffer.contiguous()
                buffer.data.copy_(current.detach())
                setattr(module, name, buffer)


@contextlib.contextmanager
def unchanged_buffers(model: nn.Module) -> Iterator[None]:
    """Undo what the block does to a model's buffers."""
    slots = BufferSlots(model)
    before = [buffer.clone() for buffer in slots.buffers]
    yield
    slots.reclaim()
    for buffer, values in zip(slots.buffers, before, strict=True):
        if buffer.shape == values.shape and buffer.is_contiguous():
            buffer.data.copy_(values)
