"""Times the parts of each step for the heartbeat. A GPU's are read later, from events, so that no step waits for it."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from sparkdl_sync.engine.heartbeat import Heartbeat


@dataclass
class _Lap:
    micro_batches: int
    marks: list[Any] = field(default_factory=list)
    waits: list[tuple[Any, Any]] = field(default_factory=list)


class Stopwatch:
    """A step has four marks: started, computed, summed and updated."""

    def __init__(self, heartbeat: Heartbeat, *, cuda: bool) -> None:
        self._heartbeat = heartbeat
        self._cuda = cuda
        self._laps: deque[_Lap] = deque()

    def start(self, micro_batches: int) -> None:
        """Begin a step."""
        self._laps.append(_Lap(micro_batches))
        self.mark()

    @contextlib.contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """On a GPU this counts only the time that it is idle. The host may wait for data while the GPU has work."""
        started = self._now()
        yield
        self._laps[-1].waits.append((started, self._now()))

    def mark(self) -> None:
        """End one part of the step."""
        self._laps[-1].marks.append(self._now())

    def stop(self) -> None:
        """End the step, and report every step whose times are known by now."""
        self.mark()
        while self._laps and (not self._cuda or self._laps[0].marks[-1].query()):
            lap = self._laps.popleft()
            first, *later = lap.marks
            computed, summed, whole = (self._seconds(first, mark) for mark in later)
            waited = sum(self._seconds(started, ended) for started, ended in lap.waits)
            self._heartbeat.add_work(computed, lap.micro_batches)
            self._heartbeat.add_times(min(waited, computed), summed - computed, whole)

    def _now(self) -> Any:
        if self._cuda:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.monotonic()

    def _seconds(self, earlier: Any, later: Any) -> float:
        return float(earlier.elapsed_time(later) / 1000 if self._cuda else later - earlier)
