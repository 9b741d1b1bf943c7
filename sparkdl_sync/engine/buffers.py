"""Makes a model's buffers independent of which worker computed which micro-batch.

Every micro-batch starts from the step's starting values. The changes are weighted like gradients,
summed with them, and applied once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from sparkdl_sync.engine.buffer_slots import BufferSlots
from sparkdl_sync.engine.comm.buckets import aligned
from sparkdl_sync.engine.comm.collective import Collective
from sparkdl_sync.engine.irregular_buffers import IrregularBuffer, Unbounded


class RunningBuffers:
    """Holds a model's buffers. A static model is known to change only statistics and counters, and only in place."""

    def __init__(self, model: nn.Module, device: torch.device, unbounded: Unbounded, *, is_static: bool) -> None:
        statistics: list[Tensor] = []
        counters: list[Tensor] = []
        self._irregular: list[IrregularBuffer] = []
        for name, buffer in model.named_buffers():
            if buffer.dtype == torch.float32 and name not in unbounded:
                statistics.append(buffer)
            elif buffer.dtype == torch.int64:
                counters.append(buffer)
            elif buffer.numel() and not is_static:
                self._irregular.append(IrregularBuffer(name, buffer, unbounded.get(name)))
        self._slots = None if is_static else BufferSlots(model)
        self._statistics = _flatten(statistics, torch.float32, device)
        self._counters = _flatten(counters, torch.int64, device)
        self._start_statistics = self._statistics.clone()
        self._start_counters = self._counters.clone()
        # The last part counts, for each irregular buffer, the micro-batches that have changed it.
        self._sizes = [len(self._statistics), len(self._counters), len(self._irregular)]
        self.size = sum(self._sizes)

    def begin_step(self) -> None:
        """Remember the values that every micro-batch of this step starts from."""
        self._start_statistics.copy_(self._statistics)
        self._start_counters.copy_(self._counters)
        for buffer in self._irregular:
            buffer.begin_step()

    def add_change(self, changes: Tensor, weight: float) -> None:
        """Add a micro-batch's changes to the step's sums."""
        if self._slots:
            self._slots.reclaim()
        statistics, counters, _ = changes.split(self._sizes)
        statistics.add_((self._statistics - self._start_statistics).mul_(weight))
        counters.add_(self._counters - self._start_counters)

    def rewind(self) -> None:
        """Put the step's starting values back."""
        self._statistics.copy_(self._start_statistics)
        self._counters.copy_(self._start_counters)

    def collect_irregular(self, changes: Tensor, micro_batch: int) -> None:
        """Keep what a micro-batch did to the irregular buffers, and count those that it changed."""
        for index, buffer in enumerate(self._irregular):
            if buffer.collect(micro_batch):
                changes.split(self._sizes)[2][index] += 1

    def apply(self, changes: Tensor, micro_batches: int) -> None:
        """Apply the summed changes of a step's micro-batches to the statistics and counters."""
        statistics, counters, _ = changes.split(self._sizes)
        self._statistics.add_(statistics)
        self._counters.add_((counters / micro_batches).round_().long())

    def combine_irregular(
        self, changes: Tensor, weights: Mapping[int, float], share: Sequence[int], collective: Collective
    ) -> None:
        """Exchange and apply the irregular buffers that any worker has changed."""
        if self._irregular:
            for buffer, changed in zip(self._irregular, changes.split(self._sizes)[2].tolist(), strict=True):
                if changed:
                    buffer.combine(weights, share, collective)


def _flatten(buffers: list[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Move the buffers into one tensor, so that one operation handles them all."""
    sizes = [aligned(buffer.numel()) for buffer in buffers]
    flat = torch.zeros(sum(sizes), dtype=dtype, device=device)
    for buffer, view in zip(buffers, flat.split(sizes) if sizes else (), strict=True):
        buffer.data = view[: buffer.numel()].view(buffer.shape).copy_(buffer)
    return flat
