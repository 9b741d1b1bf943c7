"""Judges the workers' heartbeats: whether the gang has stalled, who is behind, and who is always slow."""

from __future__ import annotations

import statistics
from collections import deque
from typing import NamedTuple

from sparkdl_sync.runs.messages import Beat

# Imports, tuning kernels and filling the first windows all come before the first batch, so it gets this much longer.
_START_FACTOR = 5
# A pause is a stall only if it is this much longer than the longest that was seen between two batches.
_GAP_FACTOR = 10
_MOST_EXCUSED_SECONDS = 3600
_SILENT_SECONDS = 3
# A worker is slow if it takes this many times the median in each of the last few windows.
_SLOW_RATIO = 1.5
_WINDOWS = 5
_WINDOW_SECONDS = 2


class Stall(NamedTuple):
    """The worker that holds a gang up. The reason follows its name in a sentence."""

    rank: int
    reason: str


class Watchdog:
    """Finds a stall: no worker has finished a batch for a time, and none is waiting for storage."""

    def __init__(self, workers: int, stall_seconds: float, now: float) -> None:
        self._workers = workers
        self._stall_seconds = stall_seconds
        self._beats: dict[int, Beat] = {}
        self._heard_at = [now] * workers
        self._progressed_at = now
        self._excused_at = now
        self._asked_at = now
        self._longest_gap: float | None = None  # None until the first batch

    def see(self, rank: int, beat: Beat, now: float) -> None:
        """Take note of a worker's heartbeat."""
        earlier_batches = self._beats[rank].batches if rank in self._beats else 0
        if beat.batches > earlier_batches:
            self._longest_gap = 0 if self._longest_gap is None else max(self._longest_gap, self._idle_seconds(now))
            self._progressed_at = now
        if beat.is_excused and now - self._progressed_at < _MOST_EXCUSED_SECONDS:
            self._excused_at = now
        self._beats[rank] = beat
        self._heard_at[rank] = now

    def stall(self, now: float) -> Stall | None:
        """Give the stall, if there is one.

        Call this often. A long time since the last call means that the driver was held up, and missed heartbeats.
        """
        if now - self._asked_at > _SILENT_SECONDS:
            self._excused_at = now
        self._asked_at = now
        if self._longest_gap is None:
            limit = _START_FACTOR * self._stall_seconds
        else:
            limit = max(self._stall_seconds, _GAP_FACTOR * self._longest_gap)
        idle = self._idle_seconds(now)
        if idle < limit:
            return None
        quietest = self._heard_at.index(min(self._heard_at))
        silence = now - self._heard_at[quietest]
        if silence > min(_SILENT_SECONDS, limit / 2) or quietest not in self._beats:
            return Stall(quietest, f"has been silent for {silence:.0f} s")
        reached = [self._beats[rank].exchanges if rank in self._beats else 0 for rank in range(self._workers)]
        if self._workers > 1 and min(reached) == max(reached):
            return Stall(0, f"has been stuck for {idle:.0f} s at the same point as all the others")
        return Stall(reached.index(min(reached)), f"is behind, and has made no progress for {idle:.0f} s")

    def _idle_seconds(self, now: float) -> float:
        return now - max(self._progressed_at, self._excused_at)


class _Work(NamedTuple):
    seconds: float
    micro_batches: int


class Pace:
    """Compares the time that each worker takes to load and compute a micro-batch."""

    def __init__(self, workers: int) -> None:
        self._totals = [_Work(0.0, 0)] * workers
        self._totals_before_window = list(self._totals)
        self._window_started_at = 0.0
        self._ratios: deque[list[float]] = deque(maxlen=_WINDOWS)

    def see(self, rank: int, beat: Beat, now: float) -> None:
        """Take note of a worker's heartbeat. A window ends only when every worker has done some work in it."""
        self._totals[rank] = _Work(beat.busy_seconds, beat.micro_batches)
        if len(self._totals) < 2 or now - self._window_started_at < _WINDOW_SECONDS:
            return
        window = [
            _Work(total.seconds - before.seconds, total.micro_batches - before.micro_batches)
            for total, before in zip(self._totals, self._totals_before_window, strict=True)
        ]
        if all(work.seconds > 0 and work.micro_batches for work in window):
            costs = [work.seconds / work.micro_batches for work in window]
            median = statistics.median_low(costs)
            self._ratios.append([cost / median for cost in costs])
            self._totals_before_window = list(self._totals)
            self._window_started_at = now

    def slow(self) -> dict[int, float]:
        """Give the ranks that were slow in every recent window, and how many times slower than the median."""
        if len(self._ratios) < _WINDOWS:
            return {}
        by_rank = zip(*self._ratios, strict=True)
        return {rank: statistics.median(ratios) for rank, ratios in enumerate(by_rank) if min(ratios) >= _SLOW_RATIO}
