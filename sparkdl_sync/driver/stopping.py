"""The reasons for which a driver stops a run that is going well: a signal, a request, a budget or an expiry."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from sparkdl_sync.config.schema import Budget
from sparkdl_sync.console import say
from sparkdl_sync.driver.expiry import ExpiryWatch
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.runs import lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location

# How long rank 0 gets to finish its step and write a checkpoint.
GRACE_SECONDS = 120
# Wrappers such as timeout send one signal twice within this time: to the process, and to its group.
_DOUBLED_SECONDS = 0.5


class Signals:
    """Notes the first SIGTERM or Ctrl-C, which asks for a stop. Ctrl-C after that interrupts at once."""

    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        self._latest = 0.0

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Handle the signals within the block, if this is the main thread.

        This takes Ctrl-C from pyspark, which would cancel every job before it could checkpoint.
        """
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _: object) -> None:
        if self.first and number == signal.SIGINT and time.monotonic() - self._latest > _DOUBLED_SECONDS:
            raise KeyboardInterrupt
        self.first = self.first or signal.Signals(number)
        self._latest = time.monotonic()


class StopConditions:
    """Knows whether a run should stop, and counts the GPU-hours that this driver has used."""

    def __init__(self, budget: Budget, held: lease.Lease, started: float) -> None:
        self._budget = budget
        self._held = held
        self._started = started
        self._counted = time.monotonic()
        self.gpu_hours = 0.0
        self.signals = Signals()
        self.expiry = ExpiryWatch()

    def count_gpus(self, gpus: int) -> None:
        """Count the time since the last call, for so many GPUs."""
        earlier = self._counted
        self._counted = time.monotonic()
        self.gpu_hours += gpus * (self._counted - earlier) / 3600

    def requested_reason(self) -> str | None:
        """Give a sentence that says how someone has asked for a stop, or None if nobody has."""
        if self.signals.first:
            return f"It got {self.signals.first.name}."
        return "A stop was requested." if self._held.stop_requested else None

    def reason(self) -> str | None:
        """Give a sentence that says why the run should stop, or None if it should go on."""
        if requested := self.requested_reason():
            return requested
        budget = self._budget
        if budget.time and time.monotonic() - self._started >= budget.time:
            return f"budget.time={budget.time:g} s is spent."
        if budget.gpu_hours and self.gpu_hours >= budget.gpu_hours:
            return f"budget.gpu_hours={budget.gpu_hours:g} is spent."
        return self.expiry.reason()


def stop(run: Location) -> None:
    """Ask a run's driver to checkpoint and stop, and wait until it has."""
    folder = RunFolder(run)
    holder = lease.holder(folder.leases) if run.is_dir() else None
    if holder is None:
        folder.require_started()
        say(f"No driver is training {run}.")
        return
    lease.request_stop(folder.leases, holder)
    say(f"Asked process {holder['pid']} on {holder['host']} to stop.")
    started = time.monotonic()
    heard = started
    while (latest := lease.holder(folder.leases)) and latest["number"] == holder["number"]:
        if latest != holder:
            holder = latest
            heard = time.monotonic()
        if time.monotonic() - heard > lease.EXPIRY_SECONDS:
            say("It has been silent for a minute, and is taken to be dead.")
            return
        if time.monotonic() - started > 2 * GRACE_SECONDS:
            raise SparkdlError(f"The driver has not stopped after {2 * GRACE_SECONDS} s. The request stands.")
        time.sleep(0.3)
