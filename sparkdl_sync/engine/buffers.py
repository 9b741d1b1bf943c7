"""Makes a model's buffers independent of which worker computed which micro-batch.

Every micro-batch starts from the step's starting values. The changes are weighted like gradients,
summed with them, and applied once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from sparkdl_sync.engine.comm.buckets import aligned
from sparkdl_sync.engine.comm.collective import Collective

# By a buffer's name: 1 where it starts at infinity, -1 where at minus infinity, and 0 elsewhere.
Unbounded = dict[str, Tensor]


class BufferSlots:
    """Remembers the tensor under each of a model's buffers' names, because a forward pass may assign new ones."""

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


def find_unbounded(model: torch.nn.Module) -> Unbounded:
    """Find the buffers of a new model that hold an infinity or a NaN."""
    return {
        name: buffer.isposinf().to(torch.int8) - buffer.isneginf().to(torch.int8)
        for name, buffer in model.named_buffers()
        if buffer.is_floating_point() and not buffer.isfinite().all()
    }


class IrregularBuffer:
    """A buffer of a user's model that is neither finite float32 statistics nor an int64 counter.

    Most are constants, such as masks, so one travels only in a step in which some micro-batch has changed it.
    """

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
