"""Combines the buffers of a user's model that are neither finite float32 statistics nor int64 counters.

Most are constants, such as masks, so a buffer travels only in a step in which some micro-batch has changed it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sparkdl_sync.engine.comm.collective import Collective

# By a buffer's name: 1 where it starts at infinity, -1 where at minus infinity, and 0 elsewhere.
Unbounded = dict[str, Tensor]


def find_unbounded(model: torch.nn.Module) -> Unbounded:
    """Find the buffers of a new model that hold an infinity or a NaN."""
    return {
        name: buffer.isposinf().to(torch.int8) - buffer.isneginf().to(torch.int8)
        for name, buffer in model.named_buffers()
        if buffer.is_floating_point() and not buffer.isfinite().all()
    }


class IrregularBuffer:
    def __init__(self, name: str, buffer: Tensor, infinities: Tensor | None) -> None:
        buffer.data = buffer.contiguous()  # An expanded tensor cannot be copied into.
        self._name = name
        self._values = torch.view_as_real(buffer.data) if buffer.is_complex() else buffer.data
        self._infinities = infinities
        self._start = self._values.clone()
        self._left: dict[int, Tensor] = {}  # what this worker's micro-batches left, by their numbers

    def begin_step(self) -> None:
        """Remember the values that every micro-batch of this step starts from."""
        self._start.copy_(self._values)
        self._left.clear()

    def collect(self, micro_batch: int) -> bool:
        """Keep what a micro-batch has left, put the step's starting values back, and say whether the two differ."""
        # Bytes are compared, because NaN differs from itself.
        if torch.equal(self._values.view(-1).view(torch.uint8), self._start.view(-1).view(torch.uint8)):
            return False
        self._left[micro_batch] = self._values.to(torch.float64, copy=True)
        self._values.copy_(self._start)
        return True

    def combine(self, weights: Mapping[int, float], share: Sequence[int], collective: Collective) -> None:
        """Apply the changes of the micro-batches in `weights`, of which this worker computed its `share`."""
        start = self._start.double()
        if self._values.is_floating_point():
            self._values.copy_(self._combine_floats(start, weights, share, collective))
            return
        change = sum((left - start for left in self._left.values()), torch.zeros_like(start))
        collective.start_sum(change, f"buffer {self._name}").wait()
        if self._values.dtype == torch.bool:
            self._values.copy_(self._start ^ (change != 0))
        else:
            self._values.copy_(start + (change / len(weights)).round())

    def _combine_floats(
        self, start: Tensor, weights: Mapping[int, float], share: Sequence[int], collective: Collective
    ) -> Tensor:
        """Give each micro-batch a row, so that the sum over workers only gathers, and is exact at any magnitude."""
        rows = torch.stack([self._left.get(n, start) if n in share else torch.zeros_like(start) for n in weights])
        collective.start_sum(rows, f"buffer {self._name}").wait()
        combined = start.clone()
        for row, weight in zip(rows, weights.values(), strict=True):
            combined += (row - start) * weight
        # A NaN or an infinity has no difference from a number.
        combined = combined.where(start.isfinite(), rows.nanmean(0))
        if self._infinities is None:
            return combined
        # What starts at infinity is a running minimum, and what starts at minus infinity a running maximum.
        extreme = torch.where(self._infinities > 0, rows.amin(0), rows.amax(0))
        return combined.where(self._infinities == 0, extreme)
