"""Tells the driver twice a second that a worker is making progress, and hears when the driver wants a pause."""

from __future__ import annotations

import contextlib
import http.client
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from sparkdl_sync.engine.comm.placement import PAUSE, Placement
from sparkdl_sync.runs.messages import Beat, Send
from sparkdl_sync.storage.retries import awaited

_SECONDS = 0.5


class Heartbeat:
    """Counts a worker's work. Only rank 0 hears of a pause."""

    def __init__(self) -> None:
        self._batches = 0
        self._exchanges = 0
        self._micro_batches = 0
        self._busy_seconds = 0.0
        self._is_checkpointing = False
        self._times = {"steps": 0.0, "data": 0.0, "compute": 0.0, "exchange": 0.0}
        self.pause_wanted = False

    def start(self, placement: Placement, send: Send) -> None:
        """Beat in a thread, for as long as the process lives."""

        def keep_beating() -> None:
            while True:
                send(self.beat())
                if placement.rank_info.rank == 0 and not self.pause_wanted:
                    with contextlib.suppress(OSError, http.client.HTTPException):
                        self.pause_wanted = placement.rendezvous.peek(PAUSE) is not None
                time.sleep(_SECONDS)

        threading.Thread(target=keep_beating, name="heartbeat", daemon=True).start()

    def beat(self) -> Beat:
        """Give the counts so far."""
        return Beat(
            batches=self._batches,
            exchanges=self._exchanges,
            busy_seconds=self._busy_seconds,
            micro_batches=self._micro_batches,
            times=dict(self._times),
            is_excused=self._is_checkpointing or bool(awaited(_SECONDS)),
        )

    def count_batch(self) -> None:
        """Note that a batch is done."""
        self._batches += 1

    def reach_exchange(self) -> None:
        """Note that this worker is about to wait for the others. One that has reached fewer exchanges is behind."""
        self._exchanges += 1

    def add_step(self, micro_batches: int, *, busy: float, data: float, exchange: float, whole: float) -> None:
        """Note where the seconds of one step went. `busy` is what its micro-batches took to load and compute."""
        self._busy_seconds += busy
        self._micro_batches += micro_batches
        self._times["steps"] += 1
        self._times["data"] += data
        self._times["compute"] += whole - data - exchange
        self._times["exchange"] += exchange

    def add_exchange(self, seconds: float) -> None:
        """Note an exchange between steps."""
        self._times["exchange"] += seconds

    @contextlib.contextmanager
    def checkpointing(self) -> Iterator[None]:
        """Keep the watchdog from taking the block for a stall."""
        self._is_checkpointing = True
        try:
            yield
        finally:
            self._is_checkpointing = False


@dataclass
class _Lap:
    micro_batches: int = 0
    marks: list[Any] = field(default_factory=list)
    waits: list[tuple[Any, Any]] = field(default_factory=list)


class Stopwatch:
    """Times each step for the heartbeat, by four marks: started, computed, summed and updated.

    A GPU's times are read later, from events, so that no step waits for it.
    """

    def __init__(self, heartbeat: Heartbeat, *, cuda: bool) -> None:
        self._heartbeat = heartbeat
        self._cuda = cuda
        self._laps: deque[_Lap] = deque()
        self.pace = 0.0  # the seconds to load and compute a micro-batch, in the latest step that is known

    def start(self) -> None:
        """Begin a step."""
        self._laps.append(_Lap())
        self.mark()

    def count(self, micro_batches: int) -> None:
        """Note a pass over so many micro-batches."""
        self._laps[-1].micro_batches += micro_batches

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
            if lap.micro_batches:
                self.pace = computed / lap.micro_batches
            self._heartbeat.add_step(
                lap.micro_batches, busy=computed, data=min(waited, computed), exchange=summed - computed, whole=whole
            )

    def _now(self) -> Any:
        if self._cuda:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.monotonic()

    def _seconds(self, earlier: Any, later: Any) -> float:
        return float(earlier.elapsed_time(later) / 1000 if self._cuda else later - earlier)
