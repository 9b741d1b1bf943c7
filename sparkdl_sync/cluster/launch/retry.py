"""Decides whether, and when, a gang that was lost is launched again."""

from __future__ import annotations

from sparkdl_sync.errors import WorkerError, WorkerLostError

_CRASH_RETRIES = 2
_PROMPT_RETRIES = 3
_MOST_SECONDS = 60


class Retries:
    """Only losses with no newer checkpoint between them count, so a run that gets on never runs out."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._step = -1
        self._losses = self._crashes = 0

    def delay_after(self, error: WorkerLostError, checkpoint_step: int) -> float:
        """The seconds to wait. It raises if the budget is spent."""
        if checkpoint_step > self._step:
            self._step = checkpoint_step
            self._losses = 0
            self._crashes = 0
        self._losses += 1
        self._crashes += error.crashed
        if self._crashes > _CRASH_RETRIES:
            raise WorkerError(f"{error}\nGave up after {self._crashes} crashes with no progress between.", error.rank)
        if self._losses > self._limit:
            raise WorkerError(
                f"{error}\nGave up: recovery.retries={self._limit} is spent with no progress.", error.rank
            )
        return 0 if self._losses <= _PROMPT_RETRIES else min(2.0 ** (self._losses - _PROMPT_RETRIES - 1), _MOST_SECONDS)
