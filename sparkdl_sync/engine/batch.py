"""A micro-batch, as the engine sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.torch_private import map_tensors, tensors_in


class Part(NamedTuple):
    """One of the micro-batches that a batch was merged from."""

    size: int
    seed: int


@dataclass(frozen=True)
class Batch:
    """The engine moves a batch's tensors, and reads only its size and its seed.

    `inputs` and `targets` are each a tensor, or any nest of tuples, lists and dicts. Other objects in them stay as
    they are.
    """

    inputs: Any
    targets: Any
    size: int
    seed: int  # for whatever is drawn for this batch
    number: int = 0  # within its pass over the split
    parts: tuple[Part, ...] = ()
    drawn: Tensor | None = None  # what the step has drawn for it, outside any CUDA graph
    planned: MicroBatch | None = None  # the samples that a feed loaded it from

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """Apply a function to each of the batch's tensors."""
        inputs = map_tensors(function, self.inputs)
        targets = map_tensors(function, self.targets)
        return replace(self, inputs=inputs, targets=targets, drawn=None if self.drawn is None else function(self.drawn))

    def tensors(self) -> list[Tensor]:
        """List the batch's tensors, in a fixed order."""
        return tensors_in(self.inputs) + tensors_in(self.targets) + ([] if self.drawn is None else [self.drawn])


def twice(nest: Any) -> Any:
    """Repeat the only row of some inputs or targets."""
    return map_tensors(lambda tensor: torch.cat([tensor, tensor]) if tensor.shape[:1] == (1,) else tensor, nest)
