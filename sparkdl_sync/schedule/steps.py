"""Cuts a run into epochs, steps and numbered micro-batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.config.schema import RunConfig


@dataclass(frozen=True)
class Step:
    """One update of the weights, and the micro-batches that make it."""

    number: int  # from 1
    epoch: int  # from 0
    micro_batches: range
    samples_before: int
    samples: int
    ends_epoch: bool
    batch_size: int  # the nominal size, which is more than `samples` in a short step


class _Stage(NamedTuple):
    """A part of a run that has one batch size."""

    steps_before: int
    samples_before: int
    batch_size: int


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
        """Give the geometry of a run over this many training samples."""
        return cls(samples, config.micro_batch, config.batch_size, config.lane_count)

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches in an epoch."""
        return ceil_div(self.samples, self.micro_batch)

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in an epoch, at the first batch size."""
        return ceil_div(self.samples, self.batch_size)

    def grown(self, growth: Iterable[Sequence[int]]) -> Geometry:
        """Give a copy in which the batch grows after these steps, to these sizes."""
        return replace(self, growth=tuple((step, size) for step, size in growth))

    def total_steps(self, epochs: int, max_steps: int | None) -> int:
        """Count the run's steps, supposing that the batch grows no further."""
        done, seen, size = [stage for stage in self._stages() if stage.samples_before < epochs * self.samples][-1]
        epoch, within = divmod(seen, self.samples)
        whole = done + ceil_div(self.samples - within, size) + (epochs - epoch - 1) * ceil_div(self.samples, size)
        return min(whole, max_steps or whole)

    def samples_after(self, steps: int) -> int:
        """Count the samples seen after this many steps."""
        done, seen, size = self._stage(steps)
        return self._advanced(seen, steps - done, size)

    def epochs_after(self, steps: int) -> float:
        """Give the epochs done after this many steps, with the fraction."""
        return self.samples_after(steps) / self.samples

    def step(self, number: int) -> Step:
        """Give the step with this number."""
        before = self.samples_after(number - 1)
        size = self._stage(number - 1).batch_size
        epoch, within = divmod(before, self.samples)
        end = min(within + size, self.samples)
        numbers = range(within // self.micro_batch, ceil_div(end, self.micro_batch))
        return Step(number, epoch, numbers, before, end - within, end == self.samples, size)

    def steps(self, done: int, total: int) -> Iterator[Step]:
        """Yield the steps after the first `done`, up to `total`."""
        return map(self.step, range(done + 1, total + 1))

    def _stages(self) -> list[_Stage]:
        stages = [_Stage(0, 0, self.batch_size)]
        for step, grown in self.growth:
            done, seen, size = stages[-1]
            stages.append(_Stage(step, self._advanced(seen, step - done, size), grown))
        return stages

    def _stage(self, steps: int) -> _Stage:
        return [stage for stage in self._stages() if stage.steps_before <= steps][-1]

    def _advanced(self, seen: int, steps: int, size: int) -> int:
        """Count the samples seen after `steps` more steps of `size`."""
        left = ceil_div(self.samples - seen % self.samples, size)
        if steps < left:
            return seen + steps * size
        epochs, rest = divmod(steps - left, ceil_div(self.samples, size))
        return (seen // self.samples + 1 + epochs) * self.samples + rest * size
