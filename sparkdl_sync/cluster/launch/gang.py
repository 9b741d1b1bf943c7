"""Runs one job on a gang of workers, once, from the driver."""

from __future__ import annotations

import base64
import contextlib
import json
import pickle
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from sparkdl_sync.cluster.launch import failures, peer_access, preflight
from sparkdl_sync.cluster.launch.hub import Hub
from sparkdl_sync.cluster.launch.launcher import Launcher
from sparkdl_sync.cluster.launch.supervisor import CLEARED, USER_ENTRY, GangSpec
from sparkdl_sync.cluster.launch.watchdog import Stall, Watchdog
from sparkdl_sync.engine.comm.placement import PAUSE
from sparkdl_sync.errors import UsageError, WorkerError, WorkerLostError
from sparkdl_sync.runs.events import Emit, Event
from sparkdl_sync.storage import Location

# How long to wait for the cause, after a failure that is only a consequence.
_CAUSE_SECONDS = 5.0
# How long tasks get to end by themselves. YARN tells Spark why an executor was lost within three seconds.
_END_SECONDS = 5.0
_TICK_SECONDS = 0.2


@dataclass(frozen=True)
class Monitoring:
    """For a gang whose workers send heartbeats.

    `on_tick` says whether rank 0 should checkpoint and pause.
    `has_trained` says whether this gang or an earlier one has taken a step.
    """

    stall_seconds: float
    on_tick: Callable[[], bool]
    has_trained: Callable[[], bool] = lambda: False


def run_gang(
    launcher: Launcher,
    entry: str,
    job: object,
    on_event: Emit,
    paths: Sequence[Location] = (),
    monitoring: Monitoring | None = None,
) -> list[Any]:
    """Call `entry` in every worker and give the results by rank. No worker outlives the call.

    No worker starts until every task has passed the preflight, which includes seeing `paths`; a
    "cleared" event then carries their findings. The callbacks run in the calling thread.
    """
    try:
        payload = cloudpickle.dumps(job)
    except Exception as error:
        raise UsageError(
            f"The function or its arguments cannot be sent to the workers: {error}\n"
            "Open files, locks and Spark objects inside the function, or leave them out."
        ) from error
    hub = Hub(launcher.bind_address, launcher.driver_address, launcher.ports)
    launch_errors: list[Exception] = []

    def launch() -> None:
        try:
            launcher.launch(GangSpec(hub.rendezvous, entry, payload, tuple(paths), launcher.interface, launcher.ports))
        except Exception as error:
            launch_errors.append(error)
            hub.events.put({"kind": "launch failed", "error": error})

    thread = threading.Thread(target=launch, name="gang", daemon=True)
    reason = None
    thread.start()
    try:
        try:
            return _Follower(hub, launcher, on_event, monitoring, own_loop=entry == USER_ENTRY).follow()
        finally:
            hub.close()
            thread.join(_END_SECONDS)
            reason = next(iter(launch_errors), None)
            if thread.is_alive():
                launcher.cancel()
                thread.join(timeout=10)
    except WorkerLostError as lost:
        raise failures.with_launchers_reason(lost, None if reason is lost else reason) from None


class _Follower:
    def __init__(
        self, hub: Hub, launcher: Launcher, on_event: Emit, monitoring: Monitoring | None, *, own_loop: bool
    ) -> None:
        self._hub = hub
        self._launcher = launcher
        self._workers = launcher.workers
        self._on_event = on_event
        self._monitoring = monitoring
        self._own_loop = own_loop
        self._watchdog: Watchdog | None = None
        self._findings: dict[int, Event] = {}
        self._hosts: dict[int, str] = {}
        self._results: dict[int, str] = {}
        self._failed: dict[int, Event] = {}
        self._ended: set[int] = set()
        self._deadline = float("inf")

    def follow(self) -> list[Any]:
        ticked = 0.0
        while len(self._ended) < self._workers and time.monotonic() < self._deadline:
            if time.monotonic() - ticked >= _TICK_SECONDS and not self._failed:
                self._tick()
                ticked = time.monotonic()
            try:
                event = self._hub.events.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                continue
            self._take(event)
        if self._failed:
            failed = list(self._failed.values())
            has_trained = self._monitoring is not None and self._monitoring.has_trained()
            raise failures.cause(failed, self._hosts, has_trained=has_trained, own_loop=self._own_loop)
        return [_unpickled(self._results[rank], rank) for rank in range(self._workers)]

    def _tick(self) -> None:
        if self._monitoring and self._monitoring.on_tick():
            self._hub.values[PAUSE] = b""
        # Spark would hold a barrier stage back for as long as it lacks a slot.
        if len(self._findings) < self._workers and self._launcher.room() < self._workers:
            raise WorkerLostError("An executor was lost before the workers started.")
        if self._watchdog and (stall := self._watchdog.stall(time.monotonic())):
            raise self._stalled(stall, " Raise recovery.stall_seconds if that is normal here.")

    def _take(self, event: Event) -> None:
        kind = event["kind"]
        if kind == "launch failed":
            if not self._failed:
                raise event["error"]
            self._deadline = 0
        elif kind == "probe":
            self._clear(event)
        elif kind == "returned":
            self._results[event["from"]] = event["value"]
        elif kind in ("raised", "exited", "unlinked"):
            self._end(event)
        elif kind == "frozen":
            if not self._failed:
                raise self._stalled(Stall(event["from"], "was frozen by a signal"), "")
        else:
            if kind == "heartbeat" and self._watchdog:
                self._watchdog.see(event, time.monotonic())
            self._on_event(event)
            if "receipt" in event:
                self._hub.values[event["receipt"]] = b""

    def _clear(self, findings: Event) -> None:
        self._findings[findings["from"]] = findings
        self._hosts[findings["from"]] = findings["host"]
        if len(self._findings) == self._workers:
            by_rank = [self._findings[rank] for rank in range(self._workers)]
            if problems := preflight.problems(by_rank):
                raise UsageError("\n".join(problems))
            self._on_event({"kind": "cleared", "findings": by_rank})
            defaults = {}
            if peer_access.must_disable(by_rank):
                defaults[peer_access.DISABLE_P2P] = "1"
                self._on_event({"kind": "notice", "text": peer_access.NOTICE, "once": True})
            self._hub.values[CLEARED] = json.dumps(defaults).encode()
            if self._monitoring:
                self._watchdog = Watchdog(self._workers, self._monitoring.stall_seconds, time.monotonic())

    def _end(self, event: Event) -> None:
        rank = event["from"]
        if rank not in self._results and rank not in self._failed:
            self._failed[rank] = event
            wait = _CAUSE_SECONDS if failures.is_consequence(event) else 0.3
            self._deadline = min(self._deadline, time.monotonic() + wait)
        if event["kind"] != "raised":
            self._ended.add(rank)

    def _stalled(self, stall: Stall, advice: str) -> WorkerLostError:
        self._hub.tell(stall.rank, {"kind": "stack"})
        stack = ""
        deadline = time.monotonic() + 2
        with contextlib.suppress(queue.Empty):
            while (event := self._hub.events.get(timeout=max(0, deadline - time.monotonic())))["kind"] != "stack":
                pass
            stack = event["text"]
        shown = f" Its Python stack, innermost call first:\n{stack}" if stack else " It gave no Python stack."
        who = f"{failures.name(stall.rank, self._hosts)} (rank {stall.rank})"
        return WorkerLostError(f"The gang stalled: {who} {stall.reason}.{advice}{shown}", stall.rank)


def _unpickled(value: str, rank: int) -> Any:
    # It came from our own worker, over a link that only the attempt's secret opens.
    try:
        return pickle.loads(base64.b64decode(value))
    except Exception as error:
        raise WorkerError(f"The result of worker {rank} cannot be loaded on the driver: {error}", rank) from error
