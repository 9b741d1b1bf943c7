"""Runs one job on a gang of workers, once, from the driver."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sparkdl_sync.cluster.launch import control, failures, peer_access, preflight, results, vitals
from sparkdl_sync.cluster.launch.channel import pack
from sparkdl_sync.cluster.launch.hub import Hub
from sparkdl_sync.cluster.launch.launcher import Launcher, StandingBackError
from sparkdl_sync.cluster.launch.supervisor import GangSpec
from sparkdl_sync.cluster.launch.watchdog import Watchdog
from sparkdl_sync.console import count
from sparkdl_sync.engine.comm.placement import JOIN_SECONDS, PAUSE
from sparkdl_sync.errors import LaunchError, UsageError, WorkerLostError
from sparkdl_sync.runs.messages import Beat, Message, Notice, Send, WriteRequest
from sparkdl_sync.storage import Location

if TYPE_CHECKING:
    from sparkdl_sync.worker.jobs import Job

# How long to wait for other failures: after one that is only a consequence, and after one that may be the cause.
_CAUSE_SECONDS = 5.0
_OTHER_FAILURES_SECONDS = 0.3
# How long tasks get to end by themselves. YARN tells Spark why an executor was lost within three seconds.
_END_SECONDS = 5.0
_CANCEL_SECONDS = 10.0
# How long the launcher gets to hand over its tasks' digests, after the last worker has ended.
_DIGEST_SECONDS = 120.0
# How long the tasks get to report on their hosts, on top of the launcher's own wait for slots.
_PREFLIGHT_SECONDS = JOIN_SECONDS
_STACK_SECONDS = vitals.STACK_SECONDS + 2
_TICK_SECONDS = 0.2


@dataclass(frozen=True)
class Monitoring:
    """How the driver watches a gang whose workers send heartbeats."""

    stall_seconds: float
    # It is called several times a second, and says whether rank 0 should checkpoint and pause.
    on_tick: Callable[[], bool] = lambda: False
    # It is called with a worker's rank and its heartbeat.
    on_beat: Callable[[int, Beat], None] = lambda rank, beat: None
    # It says whether this gang or an earlier one has taken a step.
    has_trained: Callable[[], bool] = lambda: False
    # It is given the function that lets a worker write, and may call it later and from any thread.
    on_write_request: Callable[[Callable[[], None]], None] = lambda allow: allow()
    # It is given all tasks' findings, by rank, before they are judged.
    on_findings: Callable[[Sequence[control.Findings]], None] = lambda findings: None


def run_gang(
    launcher: Launcher,
    job: Job,
    on_message: Send,
    paths: Sequence[Location] = (),
    monitoring: Monitoring | None = None,
) -> list[Any]:
    """Run a job in every worker, and give the results by rank. No worker outlives the call.

    No worker starts until every task has passed the preflight, which includes seeing `paths`. `on_message` then gets
    `Cleared`, and after it the workers' output and what their job sends. The callbacks run in the calling thread.
    """
    try:
        packed_job = pack(job)
    except Exception as error:
        raise UsageError(
            f"The function or its arguments cannot be sent to the workers: {error}\n"
            "Open files, locks and Spark objects inside the function, or leave them out."
        ) from error
    while True:
        try:
            return _launch_once(launcher, job, packed_job, on_message, paths, monitoring)
        except StandingBackError:
            launcher.stand_back()


def _launch_once(
    launcher: Launcher,
    job: Job,
    packed_job: str,
    on_message: Send,
    paths: Sequence[Location],
    monitoring: Monitoring | None,
) -> list[Any]:
    hub = Hub(launcher.bind_address, launcher.driver_address, launcher.ports, launcher.workers)
    spec = GangSpec(
        hub.address, packed_job, job.own_loop, tuple(paths), launcher.interface, launcher.ports, launcher.site
    )
    launch = _Launch(launcher, spec)
    try:
        with contextlib.closing(launch), contextlib.closing(hub):
            launcher.gather(hub.roll_call, launch.check)
            texts = _Follower(hub, launch, on_message, monitoring).follow()
            hub.roll_call.dismiss()
            digests = {} if job.returns_json else launch.await_digests()
    except WorkerLostError as lost:
        raise failures.with_launchers_reason(lost, launch.error) from None
    return [
        results.load(text, rank, as_json=job.returns_json, digest=digests.get(rank)) for rank, text in enumerate(texts)
    ]


class _Launch:
    """Runs the launcher, which blocks until its tasks have ended, in a thread of its own."""

    def __init__(self, launcher: Launcher, spec: GangSpec) -> None:
        self.launcher = launcher
        self.spec = spec
        self.error: Exception | None = None
        self._digests: Mapping[int, str | None] | None = None
        self._is_cancelled = False
        self._thread = threading.Thread(target=self._run, name="gang", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raise the launcher's error, if it has had one."""
        if self.error:
            raise self.error

    def await_digests(self) -> Mapping[int, str | None]:
        """Wait for the tasks to end, and give the digests of their workers' results, by rank."""
        self._thread.join(_DIGEST_SECONDS)
        if self._digests is None:
            raise WorkerLostError("The workers have finished, but their tasks were lost before confirming the results.")
        return self._digests

    def close(self) -> None:
        """Wait for the tasks to end, and cancel those that do not."""
        self._thread.join(_END_SECONDS)
        if self._thread.is_alive():
            self._is_cancelled = True
            self.launcher.cancel()
            self._thread.join(_CANCEL_SECONDS)

    def _run(self) -> None:
        try:
            self._digests = self.launcher.launch(self.spec)
        except Exception as error:
            if not self._is_cancelled:
                self.error = error


class _Follower:
    """Handles the messages of a gang's tasks until all have ended, or until the cause of a failure is known."""

    def __init__(self, hub: Hub, launch: _Launch, on_message: Send, monitoring: Monitoring | None) -> None:
        self._hub = hub
        self._launch = launch
        self._workers = launch.launcher.workers
        self._on_message = on_message
        self._monitoring = monitoring
        self._watchdog: Watchdog | None = None
        self._findings: dict[int, control.Findings] = {}
        self._results: dict[int, str] = {}
        self._failures: dict[int, control.Failure] = {}
        self._ended: set[int] = set()
        self._deadline = math.inf
        self._launched_at = time.monotonic()

    def follow(self) -> list[str]:
        """Give the workers' results by rank, not yet loaded, or raise the cause of their failure."""
        ticked_at = 0.0
        while len(self._ended) < self._workers and time.monotonic() < self._deadline:
            if self._launch.error and self._hub.inbox.empty():
                if self._failures:
                    break
                raise self._launch.error
            if time.monotonic() - ticked_at >= _TICK_SECONDS and not self._failures:
                self._tick()
                ticked_at = time.monotonic()
            try:
                rank, message = self._hub.inbox.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                continue
            self._handle(rank, message)
        if self._failures:
            raise failures.cause(
                list(self._failures.values()),
                self._hosts(),
                has_trained=self._monitoring is not None and self._monitoring.has_trained(),
                own_loop=self._launch.spec.own_loop,
            )
        return [self._results[rank] for rank in range(self._workers)]

    def _tick(self) -> None:
        if self._monitoring and self._monitoring.on_tick():
            self._hub.put(PAUSE, b"")
        if len(self._findings) < self._workers:
            self._check_launch()
        if self._watchdog and (stall := self._watchdog.stall(time.monotonic())):
            raise self._stalled(stall.rank, f"{stall.reason}. Raise recovery.stall_seconds if that is normal here.")

    def _check_launch(self) -> None:
        """Raise if the gang will not come together. Spark would hold a barrier stage back for ever."""
        launcher = self._launch.launcher
        if launcher.room() < self._workers:
            raise WorkerLostError("An executor was lost before the workers started.")
        limit = launcher.wait_seconds + _PREFLIGHT_SECONDS
        if time.monotonic() - self._launched_at > limit:
            raise LaunchError(
                f"Only {len(self._findings)} of {count(self._workers, 'task')} reported to the driver within "
                f"{limit:g} s. Check that no other job holds their slots, that Spark has not excluded an executor "
                "(spark.excludeOnFailure.enabled), and that every node reaches the driver and the storage. "
                "To wait longer, raise --wait (spark.sparkdl.waitSeconds)."
            )

    def _handle(self, rank: int, message: Message) -> None:
        match message:
            case control.Findings():
                if rank not in self._findings:
                    self._findings[rank] = message
                    if len(self._findings) == self._workers:
                        self._clear()
            case control.Returned():
                self._results[rank] = message.value
            case control.Raised():
                self._note_failure(message)
            case control.Exited() | control.Disconnected():
                self._note_failure(message)
                self._ended.add(rank)
            case control.Frozen():
                if not self._failures:
                    raise self._stalled(rank, "was frozen by a signal.")
            case Beat() if self._monitoring and self._watchdog:
                self._watchdog.see(rank, message, time.monotonic())
                self._monitoring.on_beat(rank, message)
            case WriteRequest() if self._monitoring:
                self._monitoring.on_write_request(lambda: self._hub.send(rank, control.WriteAllowed()))
            case WriteRequest():
                self._on_message(message)
                self._hub.send(rank, control.WriteAllowed())
            case _:
                self._on_message(message)

    def _clear(self) -> None:
        """Judge all tasks' findings, and let the workers start."""
        findings = [self._findings[rank] for rank in range(self._workers)]
        if self._monitoring:
            self._monitoring.on_findings(findings)
        if refusal := preflight.refusal(findings):
            raise refusal
        self._on_message(control.Cleared(findings))
        proceed = control.Proceed(disable_p2p=peer_access.must_disable(findings))
        if proceed.disable_p2p:
            self._on_message(Notice(peer_access.NOTICE, once=True))
        for rank in range(self._workers):
            self._hub.send(rank, proceed)
        if self._monitoring:
            self._watchdog = Watchdog(self._workers, self._monitoring.stall_seconds, time.monotonic())

    def _note_failure(self, failure: control.Failure) -> None:
        """Keep a worker's first failure, unless it has returned, and limit the wait for the others'."""
        if failure.rank in self._results or failure.rank in self._failures:
            return
        self._failures[failure.rank] = failure
        wait = _CAUSE_SECONDS if failures.is_consequence(failure) else _OTHER_FAILURES_SECONDS
        self._deadline = min(self._deadline, time.monotonic() + wait)

    def _stalled(self, rank: int, reason: str) -> WorkerLostError:
        stack = self._stack_of(rank)
        shown = f"Its Python stack, innermost call first:\n{stack}" if stack else "It gave no Python stack."
        who = failures.worker_name(rank, self._hosts())
        return WorkerLostError(f"The gang stalled: {who} (rank {rank}) {reason} {shown}", rank)

    def _stack_of(self, rank: int) -> str:
        """Ask for a worker's stack. The attempt is ending, so other messages are dropped."""
        self._hub.send(rank, control.StackRequest())
        deadline = time.monotonic() + _STACK_SECONDS
        with contextlib.suppress(queue.Empty):
            while True:
                _, message = self._hub.inbox.get(timeout=max(0, deadline - time.monotonic()))
                if isinstance(message, control.Stack):
                    return message.text
        return ""

    def _hosts(self) -> dict[int, str]:
        return {rank: found.host for rank, found in self._findings.items()}
