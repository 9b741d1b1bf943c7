"""Cuts a run into epochs, steps and numbered micro-batches, and deals those to workers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.config.schema import RunConfig


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    epoch: int  # from 0
    micro_batches: range
    samples_before: int
    samples: int
    ends_epoch: bool
    batch_size: int  # nominal, so that a short step has more than its samples


@dataclass(frozen=True)
class Geometry:
    """The sizes that fix a run's steps. A step never crosses an epoch, so an epoch's last may be short."""

    samples: int
    micro_batch: int
    batch_size: int
    lanes: int
    growth: tuple[tuple[int, int], ...] = ()  # (a step, the batch size after it)

    @classmethod
    def of(cls, config: RunConfig, samples: int) -> Geometry:
        return cls(samples, config.micro_batch, config.batch_size, config.lane_count)

    @property
    def micro_batches(self) -> int:
        return ceil_div(self.samples, self.micro_batch)

    @property
    def steps_per_epoch(self) -> int:
        """At the first batch size."""
        return ceil_div(self.samples, self.batch_size)

    def grown(self, growth: Iterable[Sequence[int]]) -> Geometry:
        return replace(self, growth=tuple((step, size) for step, size in growth))

    def total_steps(self, epochs: int, max_steps: int | None) -> int:
        """If the batch grows no further."""
        done, seen, size = [stage for stage in self._stages() if stage[1] < epochs * self.samples][-1]
        epoch, within = divmod(seen, self.samples)
        whole = done + ceil_div(self.samples - within, size) + (epochs - epoch - 1) * ceil_div(self.samples, size)
        return min(whole, max_steps or whole)

    def samples_after(self, steps: int) -> int:
        done, seen, size = self._stage(steps)
        return self._advanced(seen, steps - done, size)

    def epochs_after(self, steps: int) -> float:
        return self.samples_after(steps) / self.samples

    def step(self, number: int) -> Step:
        before = self.samples_after(number - 1)
        size = self._stage(number - 1)[2]
        epoch, within = divmod(before, self.samples)
        end = min(within + size, self.samples)
        numbers = range(within // self.micro_batch, ceil_div(end, self.micro_batch))
        return Step(number, epoch, numbers, before, end - within, end == self.samples, size)

    def steps(self, done: int, total: int) -> Iterator[Step]:
        return map(self.step, range(done + 1, total + 1))

    def share(self, micro_batches: range, rank: int, workers: int) -> list[int]:
        """Those that one worker computes. There may be none."""
        return [j for j in micro_batches if j % self.lanes % workers == rank]

    def _stages(self) -> list[tuple[int, int, int]]:
        """The steps and samples before each batch size, and that size."""
        stages = [(0, 0, self.batch_size)]
        for step, grown in self.growth:
            done, seen, size = stages[-1]
            stages.append((step, self._advanced(seen, step - done, size), grown))
        return stages

    def _stage(self, steps: int) -> tuple[int, int, int]:
        return [stage for stage in self._stages() if stage[0] <= steps][-1]

    def _advanced(self, seen: int, steps: int, size: int) -> int:
        left = ceil_div(self.samples - seen % self.samples, size)
        if steps < left:
            return seen + steps * size
        epochs, rest = divmod(steps - left, ceil_div(self.samples, size))
        return (seen // self.samples + 1 + epochs) * self.samples + rest * size
