"""Runs a user's own function or script on a gang, and launches it again when the gang is lost."""

from __future__ import annotations

import contextlib
import math
import numbers
import re
import signal
import time
from dataclasses import replace
from typing import Any

from sparkdl_sync.cluster.launch.control import Cleared, Output
from sparkdl_sync.cluster.launch.gang import Monitoring, run_gang
from sparkdl_sync.cluster.launch.launcher import Launcher, Request
from sparkdl_sync.cluster.launch.recovery import Retries
from sparkdl_sync.console import say
from sparkdl_sync.driver.gangs import GangSource
from sparkdl_sync.driver.stopping import Signals
from sparkdl_sync.errors import RunStoppedError, UsageError, WorkerError, WorkerLostError
from sparkdl_sync.report.terminal import show_output
from sparkdl_sync.runs import lease, messages, own_loops
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.recorder import ending
from sparkdl_sync.runs.scripts import Script
from sparkdl_sync.runs.working_folder import WorkingFolder
from sparkdl_sync.worker.jobs import FunctionJob

_USUAL_RETRIES = 3


def run_own_loop(
    job: FunctionJob, request: Request, gangs: GangSource, folder: RunFolder | None, retries: int | None
) -> list[Any]:
    """Give the results by rank. Without a folder nothing survives, so by default nothing is retried."""
    if retries is None:
        retries = _USUAL_RETRIES if folder else 0
    if not isinstance(retries, numbers.Integral) or retries < 0:
        raise UsageError(f"retries is {retries!r}; use a whole number, 0 or more.")
    if folder is None:
        return _Attempts(job, retries).run(gangs, request)
    own_loops.require_usable(folder)
    digest = job.function.digest if isinstance(job.function, Script) else None
    if own_loops.has_finished(folder, digest):
        say(
            f"{folder.root} is already finished with this code and these arguments; nothing to do. "
            "For other data, give a new run folder."
        )
        return [None] * len(folder.status()["workers"])
    if own_loops.has_other_work(folder, digest):
        say(f"{folder.root / 'work'} has files from an earlier call, from which your code may resume.")
    with folder.writing(), lease.hold(folder.leases) as held, own_loops.recording(folder, held, digest) as records:
        attempts = _RecordedAttempts(replace(job, run=folder.root), retries, records, held)
        try:
            results = attempts.run(gangs, request)
        except (RunStoppedError, KeyboardInterrupt) as stop:
            records.status.update(ending("stopped"), interruption=str(stop) or "It was interrupted.")
            raise
        except BaseException as error:
            records.status.update(ending("failed", error))
            raise
        records.status.update(ending("succeeded"))
        return results


class _Attempts:
    """The code may depend on the number of its workers, so every gang has as many as the first."""

    def __init__(self, job: FunctionJob, retries: int) -> None:
        self._job = job
        self._most_retries = retries
        self._retries = Retries(retries, "retries")
        self._workers = 0

    def run(self, gangs: GangSource, request: Request) -> list[Any]:
        request = replace(request, on_wait=self._check)
        while True:
            with gangs(request) as launcher, self._guarded():
                try:
                    return self._attempt(launcher)
                except WorkerLostError as lost:
                    if not self._most_retries:
                        raise
                    self._recover(lost)
                    if not (launcher.is_alive() or launcher.restarts):
                        raise WorkerError(f"{lost}\nSpark has ended. Repeat the command to carry on.") from None
                except WorkerError as error:
                    error.args = (f"{error}{self._hint(str(error))}",)
                    raise
            request = replace(request, workers=self._workers or request.workers)

    def _hint(self, traceback: str) -> str:
        """Explain the errors that come of running here, and not in the user's own process."""
        if self._job.run and re.search(r"No such file or directory: '[^/]", traceback):
            return f"\nRelative paths start in {self._job.run / 'work'}. Give your own files by absolute paths."
        if "ModuleNotFoundError" in traceback:
            return (
                "\nShip your own modules with py_files (--py-files), and packages with requirements (--requirements)."
            )
        if "Default process group has not been initialized" in traceback:
            return '\nFor torch.distributed, give backend="torch". Return a model itself, and not its DDP wrapper.'
        return ""

    def _attempt(self, launcher: Launcher) -> list[Any]:
        paths = [self._job.run] if self._job.run else []
        return run_gang(launcher, self._job, self._see, paths, Monitoring(math.inf, self._check))

    def _recover(self, lost: WorkerLostError) -> None:
        self._see(messages.Interrupted(str(lost), lost.rank))
        deadline = time.monotonic() + self._retries.delay_after(lost, 0)
        self._job = replace(self._job, restarts=self._job.restarts + 1)
        say(f"{lost}\nLaunching again.")
        while time.monotonic() < deadline:
            self._check()
            time.sleep(0.1)

    def _see(self, message: messages.Message) -> None:
        show_output(message)
        if isinstance(message, Cleared):
            self._workers = len(message.findings)

    def _check(self) -> Any:
        """Raise if the run should stop."""

    def _guarded(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class _RecordedAttempts(_Attempts):
    def __init__(self, job: FunctionJob, retries: int, records: own_loops.Records, held: lease.Lease) -> None:
        super().__init__(job, retries)
        self._records = records
        self._held = held
        self._signals = Signals()

    def _attempt(self, launcher: Launcher) -> list[Any]:
        assert self._job.run is not None
        work = WorkingFolder(self._job.run)
        self._held.check(now=True)
        work.settle()
        try:
            return super()._attempt(launcher)
        except WorkerError as error:
            if error.rank is not None:
                self._records.log(error.rank, str(error))
            raise
        finally:
            with contextlib.suppress(OSError):  # The next attempt does it.
                self._held.check(now=True)
                work.settle()

    def _see(self, message: messages.Message) -> None:
        super()._see(message)
        status = self._records.status
        self._records.see(message)
        if isinstance(message, Output):
            self._records.log(message.rank, message.text)
        elif isinstance(message, Cleared):
            status.update(attempts=status["attempts"] + 1, workers=[])
            for found in message.findings:
                self._records.log(found.rank, f"--- attempt {status['attempts']}, on {found.host}")

    def _check(self) -> Any:
        self._held.check()
        if self._signals.first == signal.SIGINT:
            raise KeyboardInterrupt
        if self._signals.first or self._held.stop_requested:
            raise RunStoppedError("Stopped on request. Repeat the command to carry on.")

    def _guarded(self) -> contextlib.AbstractContextManager[None]:
        return self._signals.caught()
