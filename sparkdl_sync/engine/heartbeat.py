"""Tells the driver, twice a second, that a worker is getting on; and hears when the driver wants a pause."""

from __future__ import annotations

import contextlib
import http.client
import threading
import time
from collections.abc import Iterator

from sparkdl_sync.engine.comm.placement import PAUSE, Placement
from sparkdl_sync.runs.messages import (
    Beat,
    Send,
)
from sparkdl_sync.storage.retries import awaited

_SECONDS = 0.5


class Heartbeat:
    def __init__(self) -> None:
        self._moves = self._exchanges = self._micro_batches = 0
        self._busy = 0.0
        self._checkpointing = False
        self._times = {"steps": 0.0, "data": 0.0, "compute": 0.0, "exchange": 0.0}
        self.pause_wanted = False

    def start(self, placement: Placement, emit: Send) -> None:
        def keep_beating() -> None:
            while True:
                emit(self.event())
                if placement.rank_info.rank == 0 and not self.pause_wanted:
                    with contextlib.suppress(OSError, http.client.HTTPException):
                        self.pause_wanted = placement.rendezvous.peek(PAUSE) is not None
                time.sleep(_SECONDS)

        threading.Thread(target=keep_beating, name="heartbeat", daemon=True).start()

    def event(self) -> Beat:
        is_excused = self._checkpointing or bool(awaited(_SECONDS))
        return Beat(self._moves, self._exchanges, self._busy, self._micro_batches, dict(self._times), is_excused)

    def move(self) -> None:
        """A batch is done."""
        self._moves += 1

    def reach_exchange(self) -> None:
        """This worker is about to wait for the others. One that has reached fewer exchanges is behind."""
        self._exchanges += 1

    def add_work(self, seconds: float, micro_batches: int) -> None:
        self._busy += seconds
        self._micro_batches += micro_batches

    def add_times(self, data: float, exchange: float, whole: float) -> None:
        """Of one step, in seconds."""
        for name, amount in (
            ("steps", 1),
            ("data", data),
            ("compute", whole - data - exchange),
            ("exchange", exchange),
        ):
            self._times[name] += amount

    def add_exchange(self, seconds: float) -> None:
        """Between steps."""
        self._times["exchange"] += seconds

    @contextlib.contextmanager
    def checkpointing(self) -> Iterator[None]:
        self._checkpointing = True
        try:
            yield
        finally:
            self._checkpointing = False
