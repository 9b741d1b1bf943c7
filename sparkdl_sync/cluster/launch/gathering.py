"""Makes a gang of tasks that start one by one, as they must where Spark refuses barrier tasks."""

from __future__ import annotations

import random
import time
from collections.abc import Callable

from sparkdl_sync.cluster.launch.launcher import REST_SECONDS, SAY_SECONDS, Launcher, Request, StandingBackError
from sparkdl_sync.cluster.launch.roll_call import RollCall
from sparkdl_sync.console import count, say
from sparkdl_sync.errors import NoRoomError

# A gang that gains no task for this part of its wait lets its slots go. Each draws its own part, so that of two
# that hold each other's slots, one goes first.
_PATIENCE = (0.25, 0.5)
_POLL_SECONDS = 0.05


class Gathering(Launcher):
    """The part of a launcher that sizes its gang by the tasks that have come. It starts `tasks` of them."""

    def plan(self, request: Request, most: int, idle_seconds: float) -> None:
        """Set out for up to `most` workers. Another application gets a free slot after `idle_seconds`."""
        self.workers = self._most = most
        self._request = request
        self._least = min(request.least or (most if request.workers else 1), most)
        self._idle_seconds = idle_seconds
        self._left_out: set[str] = set()
        self._roll_call = RollCall()
        self._deadline: float | None = None  # while it gathers

    @property
    def tasks(self) -> int:
        """A task waits in each executor that is left out, which keeps its slot from the others."""
        return self._most + len(self._left_out)

    def asked_for(self) -> str:
        """Say what the cluster is asked for, in sentences with a leading space."""
        return ""

    def gather(self, roll_call: RollCall, check: Callable[[], None]) -> None:
        self._roll_call = roll_call
        if self._deadline is None:
            self._deadline = time.monotonic() + self.wait_seconds
        try:
            self._await_enough(self._deadline, check)
        except BaseException:
            self.cancel()
            raise
        members = roll_call.waiting(self._left_out)[: self._most]
        self._deadline = None
        self.workers = len(members)
        if self.workers < self._most:
            say(f"Going on with {self.workers} of {count(self._most, 'worker')}, for want of room.")
        roll_call.seat(members)

    def _await_enough(self, deadline: float, check: Callable[[], None]) -> None:
        said_at = changed_at = time.monotonic()
        patience = random.SystemRandom().uniform(*_PATIENCE) * self.wait_seconds
        ready = 0
        while (present := len(self._roll_call.waiting(self._left_out))) < self._most:
            now = time.monotonic()
            if present != ready:
                ready = present
                changed_at = now
            if ready >= self._least and (now - changed_at >= REST_SECONDS or now > deadline):
                return
            awaited = f"{ready} of {count(self._most, 'task')} have started."
            if now > deadline:
                raise NoRoomError(
                    f"Gave up after {self.wait_seconds:g} s: {awaited}{self.asked_for()} "
                    "Ask for less, set min_workers, or wait longer with --wait (spark.sparkdl.waitSeconds)."
                )
            may_come_back = now + self._idle_seconds < deadline
            if 0 < ready < self._least and now - changed_at > patience and may_come_back:
                say(f"{awaited} Letting their slots go for a while, in case another gang is waiting for those.")
                raise StandingBackError
            if now - said_at > SAY_SECONDS:
                said_at = now
                say(f"Waiting, for up to {deadline - now:.0f} s more: {awaited}{self.asked_for()}")
            check()
            self._request.on_wait()
            time.sleep(_POLL_SECONDS)

    def stand_back(self) -> None:
        end = time.monotonic() + self._idle_seconds
        while time.monotonic() < end:
            self._request.on_wait()
            time.sleep(_POLL_SECONDS)

    def room(self) -> int:
        spare = len(self._roll_call.waiting(self._left_out))
        return min(self._most, self.workers + spare) - self._roll_call.lost()

    def regroup(self) -> None:
        """The wait comes with the next launch, since only tasks make the cluster give executors."""
        self.workers = self._most
        self._least = min(self.least(self._request), self._most)

    def leave_out(self, executor: str, *, must_have_room: bool) -> bool:
        if must_have_room and self.workers <= self.least(self._request):
            return False
        self._left_out.add(executor)
        return True
