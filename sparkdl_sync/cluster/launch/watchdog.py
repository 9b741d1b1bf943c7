"""Judges the workers' heartbeats: whether the gang has stalled, who is behind, and who is always slow."""

from __future__ import annotations

import statistics
from collections import deque
from typing import NamedTuple

from sparkdl_sync.runs.events import Event

# Imports, tuning kernels and filling the first windows all come before the first batch.
_START_FACTOR = 5
_GAP_FACTOR = 10
_EXCUSED_SECONDS = 3600
_SILENT_SECONDS = 3
_WINDOW_SECONDS = 2
_WINDOWS = 5
_SLOW_RATIO = 1.5


class Stall(NamedTuple):
    rank: int
    reason: str


class Watchdog:
    """A gang has stalled when no worker finishes a batch for a time, unless one is waiting for storage."""

    def __init__(self, workers: int, seconds: float, now: float) -> None:
        self._workers = workers
        self._seconds = seconds
        self._pulses: dict[int, Event] = {}
        self._heard = [now] * workers
        self._moved = self._excused = self._asked = now
        self._longest_gap: float | None = None

    def see(self, heartbeat: Event, now: float) -> None:
        rank = heartbeat["from"]
        if heartbeat["moves"] > self._pulses.get(rank, {"moves": 0})["moves"]:
            gap = 0 if self._longest_gap is None else now - max(self._moved, self._excused)
            self._moved = now
            self._longest_gap = max(gap, self._longest_gap or 0)
        if heartbeat["excused"] and now - self._moved < _EXCUSED_SECONDS:
            self._excused = now
        self._pulses[rank] = heartbeat
        self._heard[rank] = now

    def stall(self, now: float) -> Stall | None:
        """To be asked often. If it was not, the driver itself was held up, and may have missed heartbeats."""
        if now - self._asked > _SILENT_SECONDS:
            self._excused = now
        self._asked = now
        still = now - max(self._moved, self._excused)
        if self._longest_gap is None:
            limit = _START_FACTOR * self._seconds
        else:
            limit = max(self._seconds, _GAP_FACTOR * self._longest_gap)
        if still < limit:
            return None
        rank = self._heard.index(min(self._heard))
        if now - self._heard[rank] > min(_SILENT_SECONDS, limit / 2) or rank not in self._pulses:
            return Stall(rank, f"has been silent for {now - self._heard[rank]:.0f} s")
        reached = [self._pulses.get(rank, {"exchanges": 0})["exchanges"] for rank in range(self._workers)]
        if self._workers > 1 and min(reached) == max(reached):
            return Stall(0, f"has been stuck for {still:.0f} s at the same point as all the others")
        return Stall(reached.index(min(reached)), f"is behind, and has made no progress for {still:.0f} s")


class Pace:
    """Compares the time that each worker takes to load and compute a micro-batch."""

    def __init__(self, workers: int) -> None:
        self._totals = [(0.0, 0)] * workers
        self._marks = list(self._totals)
        self._marked = 0.0
        self._ratios: deque[list[float]] = deque(maxlen=_WINDOWS)

    def see(self, heartbeat: Event, now: float) -> None:
        self._totals[heartbeat["from"]] = (heartbeat["busy"], heartbeat["micro_batches"])
        if len(self._totals) < 2 or now - self._marked < _WINDOW_SECONDS:
            return
        spans = [
            (total[0] - mark[0], total[1] - mark[1]) for total, mark in zip(self._totals, self._marks, strict=True)
        ]
        if all(seconds > 0 and count for seconds, count in spans):
            each = [seconds / count for seconds, count in spans]
            usual = statistics.median_low(each)
            self._ratios.append([seconds / usual for seconds in each])
            self._marks = list(self._totals)
            self._marked = now

    def slow(self) -> dict[int, float]:
        """The ranks that were slow in every recent window, and how many times slower than the median."""
        by_rank = zip(*self._ratios, strict=True) if len(self._ratios) == _WINDOWS else ()
        return {rank: statistics.median(ratios) for rank, ratios in enumerate(by_rank) if min(ratios) >= _SLOW_RATIO}
