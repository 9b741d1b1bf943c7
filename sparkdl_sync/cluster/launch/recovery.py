"""Decides whether and when a lost gang is launched again, and which executors are then left out of it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sparkdl_sync.cluster.launch import failures
from sparkdl_sync.cluster.launch.control import Findings
from sparkdl_sync.cluster.launch.launcher import Launcher
from sparkdl_sync.errors import GpuError, WorkerError, WorkerLostError

_CRASH_RETRIES = 2
_PROMPT_RETRIES = 3
_MOST_SECONDS = 60
# An executor is left out at its second crash within this time.
_WINDOW_SECONDS = 3600
# A bug in the job crashes on any executor. So crashes may cost only one executor in so many, though always a few.
_ONE_IN = 16
_ALWAYS_ALLOWED = 2


class Retries:
    """Counts the losses of a gang since the newest checkpoint, so that a run that makes progress never runs out."""

    def __init__(self, limit: int, setting: str = "recovery.retries") -> None:
        self._limit = limit
        self._setting = setting
        self._checkpoint_step = -1
        self._losses = 0
        self._crashes = 0

    def forget_crashes(self) -> None:
        """Start the count of crashes again, because their likely cause has been removed."""
        self._crashes = 0

    def delay_after(self, error: WorkerLostError, checkpoint_step: int) -> float:
        """Count a loss, and give the seconds to wait before the next launch. Raise if the retries are spent."""
        if checkpoint_step > self._checkpoint_step:
            self._checkpoint_step = checkpoint_step
            self._losses = 0
            self._crashes = 0
        self._losses += 1
        if error.crashed:
            self._crashes += 1
        if self._crashes > _CRASH_RETRIES:
            raise WorkerError(f"{error}\nGave up after {self._crashes} crashes with no progress between.", error.rank)
        if self._losses > self._limit:
            raise WorkerError(f"{error}\nGave up: {self._setting}={self._limit} is spent with no progress.", error.rank)
        if self._losses <= _PROMPT_RETRIES:
            return 0
        earlier_delays = self._losses - _PROMPT_RETRIES - 1
        return min(2.0**earlier_delays, _MOST_SECONDS)


class Suspects:
    """Remembers where the workers of one launcher's gangs have crashed."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._findings: Sequence[Findings] = ()
        self._crashed_at: dict[str, float] = {}  # by executor
        self._left_out: list[str] = []  # as they are named to the user
        self._left_out_for_crashes = 0

    def see(self, findings: Sequence[Findings]) -> None:
        """Take note of where a gang's tasks are, by rank. Between gangs, give none."""
        self._findings = findings

    def blame(self, error: WorkerLostError | GpuError, now: float) -> bool:
        """Count a crash against the executor in which it happened, and tell whether that is now left out."""
        found = self._findings_of(error.rank)
        if found is None or not found.executor:
            return False
        if isinstance(error, GpuError):  # No code of the user's has run, and so the job cannot be at fault.
            return self._leave_out(found, must_have_room=False)
        is_repeated = now - self._crashed_at.get(found.executor, -math.inf) < _WINDOW_SECONDS
        self._crashed_at[found.executor] = now
        allowed = max(_ALWAYS_ALLOWED, len({each.executor for each in self._findings}) // _ONE_IN)
        if not is_repeated or self._left_out_for_crashes >= allowed:
            return False
        # Only an error that names the hardware is worth a wait for another executor.
        if not self._leave_out(found, must_have_room=not failures.is_hardware_fault(str(error))):
            return False
        self._left_out_for_crashes += 1
        return True

    def location(self, rank: int | None) -> str:
        """Name a worker's executor and GPU in a sentence on a new line, or give nothing if neither is known."""
        found = self._findings_of(rank)
        if found is None or not (found.executor or found.gpus):
            return ""
        return f"\nIt ran {'in' if found.executor else 'on'} {_name(found)}."

    def summary(self) -> str:
        """Name all the executors that are left out, on a new line, or give nothing if there are none."""
        if not self._left_out:
            return ""
        return (
            f"\nLeft out because workers failed there: {'; '.join(self._left_out)}. "
            "If the job works elsewhere, have an administrator check that hardware."
        )

    def _leave_out(self, found: Findings, *, must_have_room: bool) -> bool:
        if not self._launcher.leave_out(found.executor, must_have_room=must_have_room):
            return False
        self._left_out.append(_name(found))
        return True

    def _findings_of(self, rank: int | None) -> Findings | None:
        return self._findings[rank] if rank is not None and self._findings else None


def _name(found: Findings) -> str:
    place = f"executor {found.executor} on {found.host}" if found.executor else found.host
    return f"{place}, with the GPU {found.gpus[0]}" if found.gpus else place
