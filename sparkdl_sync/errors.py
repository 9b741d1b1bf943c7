"""The errors that users see.

Each has the exit code that the command line gives it, and a kind. The kind names the error where its class cannot: on
its way from a worker to the driver, and in a run's status.json.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class SparkdlError(Exception):
    """Base of every error that sparkdl-sync raises on purpose."""

    kind = "error"
    exit_code = 1


class UsageError(SparkdlError):
    """Bad input, settings or set-up. Nothing was changed."""

    kind = "usage"
    exit_code = 2


class LaunchError(UsageError):
    """A gang could not start, because of the network or for lack of time.

    On a run's first launch the set-up is the likely fault. Later the fault may pass, so the launch is repeated.
    """


class NoRoomError(UsageError):
    """The cluster gave too few slots within the time that a gang may wait."""


class GpuError(UsageError):
    """torch cannot use the GPU of the worker `rank`. A run goes on without that worker's executor, if it can."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank


class WorkerError(SparkdlError):
    """A worker raised or died. The message holds its rank and its own traceback."""

    kind = "worker"

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class WorkerLostError(WorkerError):
    """A worker ended through no fault of the job's own, so another attempt may succeed.

    `crashed` means that it may be the job's fault after all, as with a segmentation fault.
    """

    kind = "lost"

    def __init__(self, message: str, rank: int | None = None, *, crashed: bool = False) -> None:
        super().__init__(message, rank)
        self.crashed = crashed


class DivergedError(WorkerError):
    """The loss or the weights are no longer finite."""

    kind = "diverged"


class RequirementError(SparkdlError):
    """Training finished, but a metric fell short of a `require.<metric>` setting."""

    kind = "requirement"
    exit_code = 3


class CollapsedError(RequirementError):
    """Training finished, but the model fell to chance after it had been well above."""

    kind = "collapsed"


class RunBusyError(SparkdlError):
    """Another driver holds the run."""

    kind = "busy"
    exit_code = 4


class RunStoppedError(SparkdlError):
    """The run stopped at a budget or on request. The same call resumes it."""

    kind = "stopped"
    exit_code = 75


def first_line(error: BaseException) -> str:
    """Give the start of an exception's message, or its type if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Give a sentence that suggests the closest choice, with a leading space, or an empty string."""
    close = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {close[0]}?" if close else ""
