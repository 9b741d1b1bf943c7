"""Makes running statistics independent of which worker computed which micro-batch.

Every micro-batch starts from the step's starting values. The changes are weighted like gradients,
summed with them, and applied once.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sparkdl_sync.comm.buckets import aligned


class RunningBuffers:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        buffers = list(model.buffers())
        # A mask may hold infinities, which have no difference.
        self._statistics = _flatten(
            [b for b in buffers if b.dtype == torch.float32 and b.isfinite().all()], torch.float32, device
        )
        self._counters = _flatten([b for b in buffers if b.dtype == torch.int64], torch.int64, device)
        self._start = self._statistics.clone(), self._counters.clone()
        self._sizes = [len(self._statistics), len(self._counters)]
        self.size = sum(self._sizes)

    def begin_step(self) -> None:
        self._start[0].copy_(self._statistics)
        self._start[1].copy_(self._counters)

    def add_change(self, changes: Tensor, weight: float) -> None:
        statistics, counters = changes.split(self._sizes)
        statistics.add_((self._statistics - self._start[0]).mul_(weight))
        counters.add_(self._counters - self._start[1])

    def rewind(self) -> None:
        self._statistics.copy_(self._start[0])
        self._counters.copy_(self._start[1])

    def apply(self, changes: Tensor, micro_batches: int) -> None:
        statistics, counters = changes.split(self._sizes)
        self._statistics.add_(statistics)
        self._counters.add_((counters / micro_batches).round_().long())


def _flatten(buffers: list[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Move the buffers into one tensor, so that one operation handles them all."""
    sizes = [aligned(buffer.numel()) for buffer in buffers]
    flat = torch.zeros(sum(sizes), dtype=dtype, device=device)
    for buffer, view in zip(buffers, flat.split(sizes) if sizes else (), strict=True):
        buffer.data = view[: buffer.numel()].view(buffer.shape).copy_(buffer)
    return flat
