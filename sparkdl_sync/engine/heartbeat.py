"""Tells the driver twice a second that a worker is making progress, and hears when the driver wants a pause."""

from __future__ import annotations

import contextlib
import http.client
import threading
import time
from collections.abc import Iterator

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

    def add_work(self, seconds: float, micro_batches: int) -> None:
        """Note how long some micro-batches took to load and compute."""
        self._busy_seconds += seconds
        self._micro_batches += micro_batches

    def add_times(self, data: float, exchange: float, whole: float) -> None:
        """Note where the seconds of one step went."""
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
