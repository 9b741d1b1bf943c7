"""Tensors that take no memory until an operation needs their values: those in a file, or with another worker."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from sparkdl_sync.errors import UsageError
from sparkdl_sync.torch_private import Dispatching, map_tensors, tensors_in, written_by

_HALVES = (torch.bfloat16, torch.float16)
_Steps = tuple[Callable[[Tensor], Tensor], ...]


class Source(ABC):
    """Where a deferred tensor's values are."""

    name: str

    @property
    def held(self) -> Tensor | None:
        """The values, if this process keeps them."""
        return None

    @abstractmethod
    def read(self) -> Tensor: ...

    def check_write(self) -> None:
        """Raise unless the values may be changed now."""
        raise UsageError(f"{self.name} cannot be changed in place.")


class Deferred(Dispatching):
    """Each operation reads the values anew, beneath autograd, so a pass has the graph and the bits of a plain one.

    A view, or autocast's copy, is deferred too. What a forward pass keeps for the backward one then takes no memory.
    """

    source: Source
    steps: _Steps  # from the source's values to these

    @classmethod
    def of(cls, source: Source, like: Tensor, device: torch.device, steps: _Steps = ()) -> Deferred:
        tensor = cls.without_memory(like, device)
        tensor.source = source
        tensor.steps = steps
        return tensor

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """torch's own setter would change the wrapper, and leave the source as it is."""
        is_itself = isinstance(values, Deferred) and values.source is self.source
        if not (is_itself and (values.dtype, values.stride()) == (self.dtype, self.stride())):
            self.detach().copy_(values)

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        values = real(self).numpy(force=force)
        values.flags.writeable = False  # A change would not reach the source.
        return values

    def tolist(self) -> Any:
        return real(self).tolist()

    def bound_for(self, device: torch.device) -> Deferred:
        """Give a tensor whose values go to a device when they are read."""
        return Deferred.of(self.source, self, device, (*self.steps, lambda values: values.to(device)))

    def from_source(self, values: Tensor) -> Tensor:
        for step in self.steps:
            values = step(values)
        return values

    @classmethod
    def dispatch(cls, operation: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        first, *rest = arguments
        if isinstance(first, Deferred) and not tensors_in((rest, options)):
            is_cast = operation is torch.ops.aten._to_copy.default and options.get("dtype") in _HALVES
            if operation.is_view or (is_cast and first.dtype not in _HALVES and "device" not in options):
                return first._then(lambda values: operation(values, *rest, **options))
        written = [each for each in written_by(operation, arguments, options) if isinstance(each, Deferred)]
        for tensor in written:
            tensor.source.check_write()
        if not written:
            return operation(*map_tensors(real, arguments), **map_tensors(real, options))
        # Every worker runs the same writes, and the owner's count.
        if written[0].source.held is not None:
            operation(*map_tensors(real, arguments), **map_tensors(real, options))
        return written[0]

    def _then(self, step: Callable[[Tensor], Any]) -> Any:
        blank = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")
        shaped = step(blank)
        if isinstance(shaped, Tensor):
            return Deferred.of(self.source, shaped, self.device, (*self.steps, step))
        return [self._then(lambda values, index=index: step(values)[index]) for index in range(len(shaped))]  # type: ignore[misc]


def real(tensor: Tensor) -> Tensor:
    """Give a plain tensor, reading it if it is deferred."""
    return tensor.from_source(tensor.source.read()) if isinstance(tensor, Deferred) else tensor


def held(tensor: Tensor) -> Tensor | None:
    """Give a plain tensor if this process keeps its values, and None if it does not."""
    if not isinstance(tensor, Deferred):
        return tensor
    return None if tensor.source.held is None else tensor.from_source(tensor.source.held)


def in_memory_order(tensor: Tensor) -> Tensor:
    """Give a flat view of a tensor that has no gaps, whatever the order of its dimensions."""
    return tensor.detach().as_strided([tensor.numel()], [1])
