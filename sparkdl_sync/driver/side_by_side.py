"""Trains many runs, as many at a time as there is room for."""

from __future__ import annotations

import contextlib
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

from sparkdl_sync.cluster.launch.launcher import Launcher, MachineShare, Request
from sparkdl_sync.console import count, say, speaker
from sparkdl_sync.driver.gangs import GangSource
from sparkdl_sync.driver.stopping import Signals
from sparkdl_sync.errors import RunStoppedError, SparkdlError
from sparkdl_sync.runs import lease
from sparkdl_sync.runs.folder import RunFolder

_POLL_SECONDS = 0.3


class Member(NamedTuple):
    """One of the runs. They start in their order. An error that `train` lets through is a failure of the whole."""

    name: str
    folder: RunFolder
    train: Callable[[GangSource], None]


def train_all(
    runs: Sequence[Member],
    like: Request,
    workers: int,
    parallel: int | None,
    gangs: GangSource,
    most: int = sys.maxsize,
) -> BaseException | None:
    """Train runs whose gangs are `like` a request, and give the error that left them incomplete, if any."""
    # One large gang is asked for and never launched. That starts Spark for all, and tells how much room there is.
    slots = workers * min(parallel or most, most, len(runs))
    with gangs(replace(like, workers=slots if parallel else None, most=slots, least=workers, fill=True)) as launcher:
        at_once = max(1, launcher.workers // workers)
        say(f"Training {count(len(runs), 'run')}, {at_once} at a time, on up to {count(workers, 'worker')} each.")
        errors = _ParallelRuns(runs, gangs, at_once).train_all(lambda: launcher.room() // workers)
    failures = [error for error in errors if not isinstance(error, RunStoppedError)]
    return next(iter(failures or errors), None)


class _ParallelRuns:
    """Trains runs in a thread for each gang that fits. Each thread takes the next run that is waiting."""

    def __init__(self, runs: Sequence[Member], gangs: GangSource, at_once: int) -> None:
        self._gangs = gangs
        self._at_once = at_once
        self._waiting: queue.SimpleQueue[Member] = queue.SimpleQueue()
        for run in runs:
            self._waiting.put(run)
        self._running: dict[int, Member] = {}
        self._errors: list[BaseException] = []
        self._signals = Signals()

    def train_all(self, room: Callable[[], int]) -> list[BaseException]:
        """Train until no run is left or a signal comes, and give the errors.

        `room` says how many gangs fit now. A cluster's executors may come long after the first.
        """
        with self._signals.caught():
            threads = list(map(self._start_thread, range(self._at_once)))
            while not self._signals.first and any(thread.is_alive() for thread in threads):
                if not self._waiting.empty() and room() > len(threads):
                    threads.append(self._start_thread(len(threads)))
                    say(f"There is now room for {len(threads)} runs at a time.")
                time.sleep(_POLL_SECONDS)
            if self._signals.first:
                say("Stopping each run at a checkpoint.")
                self._errors.append(RunStoppedError("Stopped. Repeat the command to carry on."))
            while any(thread.is_alive() for thread in threads):
                self._ask_to_stop()
                time.sleep(_POLL_SECONDS)
        return [KeyboardInterrupt()] if self._signals.first == signal.SIGINT else self._errors

    def _start_thread(self, index: int) -> threading.Thread:
        """Start a thread that trains runs. It is a daemon, so that a second Ctrl-C need not wait for it."""
        thread = threading.Thread(target=self._work, args=[index], name="sweep", daemon=True)
        thread.start()
        return thread

    def _ask_to_stop(self) -> None:
        for run in list(self._running.values()):
            with contextlib.suppress(OSError):  # It is asked again.
                if run.folder.leases.exists() and (holder := lease.holder(run.folder.leases)):
                    lease.request_stop(run.folder.leases, holder)

    def _work(self, index: int) -> None:
        try:
            while not self._signals.first:
                self._train(self._waiting.get_nowait(), index)
        except queue.Empty:
            pass
        except Exception as error:
            self._errors.append(error)

    def _train(self, run: Member, index: int) -> None:
        def gangs(request: Request) -> AbstractContextManager[Launcher]:
            if self._signals.first:
                raise RunStoppedError("The sweep was stopped.")
            share = MachineShare(index, count=max(index + 1, self._at_once))
            return self._gangs(replace(request, share=share))

        self._running[index] = run
        speaker.set(f"[{run.name}] ")
        try:
            run.train(gangs)
        except SparkdlError as error:
            say(str(error))
            self._errors.append(error)
        finally:
            del self._running[index]
