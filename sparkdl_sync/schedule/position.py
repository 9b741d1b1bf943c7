"""Which steps each pass over a user's loader has, however the passes before it were left."""

from __future__ import annotations

from sparkdl_sync.errors import UsageError

_MOST_PEEKS = 20


class Position:
    """With `epochs`, one pass has them all. Without, each pass is an epoch, and one that is left early is over.

    A pass that is left at its first batch is only a look, perhaps by one worker alone, and moves nothing.
    """

    def __init__(self, steps_per_epoch: int, epochs: int | None, restored_step: int | None = None) -> None:
        self._steps_per_epoch = steps_per_epoch
        self._epochs = epochs
        self.steps_done = restored_step or 0
        self._go_to(self.steps_done)
        self._is_restored = restored_step is not None
        self._has_ended = False

    def set_epoch(self, epoch: int) -> None:
        if self._epochs:
            return
        start = epoch * self._steps_per_epoch
        end = start + self._steps_per_epoch
        if not (self._is_restored and start <= self._first <= end):
            self._go_to(start)
            self.steps_done = start
        self._end = end

    def begin_pass(self) -> tuple[int, int]:
        """Give the steps that are done before the pass, and after it."""
        if self._has_ended:
            raise UsageError(
                f"This loader has given all of its epochs={self._epochs}. "
                "Leave epochs out, and each pass over it is the next epoch."
            )
        self._peeks += 1
        if self._peeks > _MOST_PEEKS:
            raise UsageError("next(iter(loader)) gives the same batch every time. Keep one iterator, or loop over it.")
        self._pass = (self._first, self._end)
        return self._pass

    def reach(self, step: int) -> None:
        """Take note that a step's batch is given out. Steps count from 1."""
        first, end = self._pass
        self.steps_done = step
        if step > first + 1:
            self._go_to(step if self._epochs else end)

    def end_pass(self, end: int) -> None:
        self._go_to(end)
        self._has_ended = bool(self._epochs)

    def _go_to(self, step: int) -> None:
        self._first = step
        self._end = (self._epochs or step // self._steps_per_epoch + 1) * self._steps_per_epoch
        self._is_restored = False
        self._peeks = 0
