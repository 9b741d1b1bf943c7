"""The memory that the state of training takes at each level of sharding, and the least level that fits."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import count
from sparkdl_sync.errors import UsageError
from sparkdl_sync.schedule.memory import MOST_COPIED_MB, SMALL_STATE_MB

LEVELS = ("none", "optimizer", "all")
# Unless more is known, shard=auto leaves the rest of a worker's memory to activations, data and libraries.
_SHARE_FOR_STATE = 0.7
USUAL_GPU_MB = 80 * 1024
# With shard=all, about so many groups of weights or gradients are on their way or in use.
_GROUPS_IN_USE = 4
_MOST_WORKERS = 4096
_SHARED_OUT = {
    "optimizer": "the optimizer's state",
    "all": "the weights, their gradients and the optimizer's state",
}


class Memory(NamedTuple):
    """What each worker computes in."""

    mb: int
    is_gpu: bool
    reserved_mb: int | None = None  # for all but the state
    is_share: bool = False  # of a machine, so that more workers there would each have less

    @property
    def roomy_mb(self) -> float:
        """The most state that leaves room to compute."""
        return _SHARE_FOR_STATE * self.mb if self.reserved_mb is None else self.mb - self.reserved_mb


def dealt(sizes: Sequence[int], workers: int) -> list[int]:
    """Give each tensor an owner: the largest first, to whoever has least so far."""
    loads = [(0, rank) for rank in range(workers)]
    owners = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], owners[index]))
    return owners


@functools.lru_cache(64)
def _largest_share(sizes: tuple[int, ...], workers: int) -> int:
    loads = [0] * workers
    for size, owner in zip(sizes, dealt(sizes, workers), strict=True):
        loads[owner] += size
    return max(loads)


@dataclass(frozen=True)
class Footprint:
    """The bytes of a model's parameters: of each one that can have an owner, and of all those that cannot."""

    config: RunConfig
    trained: tuple[int, ...]
    frozen: tuple[int, ...] = ()
    common_trained: int = 0
    common_frozen: int = 0
    obstacle: str | None = None  # what in the model or its optimizer cannot be sharded

    def state_mb(self, level: str, workers: int, *, is_gpu: bool) -> float:
        """Give the most that any worker keeps where it computes. A GPU's best weights are on its host."""
        config = self.config
        weights = 1 + bool(config.ema) + (config.keeps_best and not is_gpu)
        gradients = 3 if config.exact else 1
        moments = 1 if config.optimizer.name in ("sgd", "lars", "muon") and not config.is_custom else 2
        total = self.common_trained * (weights + gradients + moments) + self.common_frozen
        own = _largest_share(self.trained, 1 if level == "none" else workers)
        if level != "all":
            return (total + sum(self.trained) * (weights + gradients) + own * moments + sum(self.frozen)) / 2**20
        sizes = [*self.trained, *self.frozen]
        group = max(max(sizes, default=0), min(config.exchange.bucket_mb * 2**20, sum(sizes) / _GROUPS_IN_USE))
        total += own * (weights + gradients + moments) + _largest_share(self.frozen, workers)
        return (total + _GROUPS_IN_USE * group) / 2**20

    def host_mb(self, workers: int, *, cuda: bool) -> int:
        """Give the host memory to ask for, beyond what a small model takes. On CPUs that is for the least sharding."""
        stated = self.config.device_memory_mb
        memory = Memory(stated or USUAL_GPU_MB, cuda)
        level = self.best_level(memory, workers) if stated or cuda else self.levels[0]
        need = self.state_mb(level, workers, is_gpu=cuda)
        if cuda:
            best = self.config.keeps_best * _largest_share(self.trained, workers if level == "all" else 1)
            need = min(need, MOST_COPIED_MB) + (best + 2 * max([0, *self.trained, *self.frozen])) / 2**20
        return round(max(0, need - SMALL_STATE_MB))

    def obstacle_to(self, level: str) -> str | None:
        """Name what keeps a run from a level of sharding, if anything does."""
        return None if level == "none" else self.obstacle or self.config.obstacle_to_sharding(level)

    @property
    def levels(self) -> list[str]:
        """The levels that the run may take, the least first."""
        if self.config.shard == "auto":
            return [level for level in LEVELS if not self.obstacle_to(level)]
        if obstacle := self.obstacle_to(self.config.shard):
            raise UsageError(f"shard={self.config.shard} does not go with {obstacle}. Change that, or set shard=none.")
        return [self.config.shard]

    def best_level(self, memory: Memory, workers: int) -> str:
        """Give the least level that leaves room to compute, or else the one that needs least."""
        if self.state_mb(self.levels[0], 1, is_gpu=memory.is_gpu) <= memory.roomy_mb:
            return self.levels[0]
        needs = {level: self.state_mb(level, workers, is_gpu=memory.is_gpu) for level in self.levels}
        roomy = (level for level, need in needs.items() if need <= memory.roomy_mb)
        return next(roomy, min(needs, key=needs.__getitem__))

    def level(self, memory: Memory, workers: int, *, is_roomy: bool = False) -> str:
        """Give `best_level`, and refuse a gang in which even that does not fit."""
        level = self.best_level(memory, workers)
        if (need := self.state_mb(level, workers, is_gpu=memory.is_gpu)) > (memory.roomy_mb if is_roomy else memory.mb):
            besides = f", of which it needs {gigabytes(memory.reserved_mb)} besides" if memory.reserved_mb else ""
            how = f"shard={level}{', which needs least' if self.config.shard == 'auto' else ''}"
            raise UsageError(
                f"The model does not fit. On {count(workers, 'worker')} with {how}, its weights, gradients and "
                f"optimizer take {gigabytes(need)} on each, and a worker has {gigabytes(memory.mb)}{besides}. "
                f"{self.remedy(memory)}"
            )
        return level

    def fewest_workers(self, memory: Memory, *, is_roomy: bool = False) -> int | None:
        """Count the workers among whom the state fits, if any number will do."""

        def fits(workers: int) -> bool:
            needs = (self.state_mb(level, workers, is_gpu=memory.is_gpu) for level in self.levels)
            return min(needs) <= (memory.roomy_mb if is_roomy else memory.mb)

        most = min(max(len(self.trained), len(self.frozen), 1), _MOST_WORKERS)
        return next(filter(fits, range(1, most + 1))) if fits(most) else None

    def announcement(self, level: str, memory: Memory, workers: int) -> str:
        whole, own = (self.state_mb(each, workers, is_gpu=memory.is_gpu) for each in ("none", level))
        in_vain = " That saves nothing: leave shard out." if own >= whole else ""
        return (
            f"Using shard={level}, to divide {_SHARED_OUT[level]} among {count(workers, 'worker')}. "
            f"Each keeps up to {gigabytes(own)} in place of {gigabytes(whole)}, and has {gigabytes(memory.mb)}."
            f"{in_vain}"
        )

    def remedy(self, memory: Memory) -> str:
        """Say how many workers of a size the state needs."""
        config = self.config
        automatic = replace(self, config=config.model_copy(update={"shard": "auto"}))
        fewest = automatic.fewest_workers(memory)
        workers = automatic.fewest_workers(memory, is_roomy=True) or fewest
        if workers is None:
            reason = f"It cannot be sharded further with {self.obstacle_to('all')}" if self.obstacle_to("all") else ""
            return f"{reason or 'No number of workers is enough'}. Give each more memory, or train less of the model."
        changes = [f"workers={workers}"]
        changes += ["shard=auto"] if config.shard not in ("auto", automatic.best_level(memory, workers)) else []
        if workers > config.largest_batch // config.micro_batch:
            changes.append(f"batch_size={workers * config.micro_batch}")
        where = ", on more machines" if memory.is_share else ""
        may_do_with_fewer = fewest != workers and memory.reserved_mb is None
        tight = f" The state alone fits on {fewest}, with little room to compute." if may_do_with_fewer else ""
        return f"It needs {count(workers, 'worker')} of that size{where}: set {' and '.join(changes)}.{tight}"


def gigabytes(mb: float) -> str:
    return f"{mb / 1024:.3g} GB" if mb >= 1000 else f"{mb:.3g} MB"
