"""Launches a run's gang, again and again if need be, until the run ends or is stopped."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sparkdl_sync.cluster.launch.control import Cleared, Findings
from sparkdl_sync.cluster.launch.gang import Monitoring, run_gang
from sparkdl_sync.cluster.launch.launcher import Launcher, Request
from sparkdl_sync.cluster.launch.recovery import Retries, Suspects
from sparkdl_sync.cluster.launch.watchdog import Pace
from sparkdl_sync.console import count, say
from sparkdl_sync.driver.gangs import GangSource
from sparkdl_sync.driver.stopping import GRACE_SECONDS, StopConditions
from sparkdl_sync.driver.storage_queue import StorageQueue
from sparkdl_sync.errors import (
    CollapsedError,
    GpuError,
    LaunchError,
    NoRoomError,
    RequirementError,
    RunBusyError,
    RunStoppedError,
    UsageError,
    WorkerError,
    WorkerLostError,
)
from sparkdl_sync.report import page, tracking
from sparkdl_sync.report.notebook import LiveView, in_notebook
from sparkdl_sync.report.terminal import TrainingDisplay
from sparkdl_sync.runs import identity, messages
from sparkdl_sync.runs.definition import Definition
from sparkdl_sync.runs.diagnosis import Standing
from sparkdl_sync.runs.lease import Lease
from sparkdl_sync.runs.recorder import Recorder
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.storage.credentials import Expiry
from sparkdl_sync.tasks.measured import goals_of
from sparkdl_sync.worker.jobs import TrainingJob

# The workers' times are stored this often, and at the end of each attempt.
_TIMES_SECONDS = 600
# A gang that is to stop gets the time to write its state at this speed.
_SLOW_MB_A_SECOND = 20


class Driver:
    """Takes a run through its attempts, and holds what lasts from one attempt to the next."""

    def __init__(
        self, job: TrainingJob, geometry: Geometry, definition: Definition, held: Lease, started: float
    ) -> None:
        self.definition = definition
        self.job = job
        self.held = held
        should_be_accurate = bool(job.spec.class_rows) and not job.spec.has_own_loss
        self.recorder = Recorder(
            job.run, job.config, geometry, job.spec.outputs.positive_class, should_be_accurate=should_be_accurate
        )
        self.stops = StopConditions(job.config.budget, held, started)
        self.storage = StorageQueue(self.stops.reason)
        self._earlier_gpu_hours = self.recorder.status["gpu_hours"]
        self.live = LiveView(self.recorder.status) if in_notebook() else None
        self._retries = Retries(job.config.recovery.retries)
        self.has_trained = False  # in any of this driver's attempts
        self.notices: set[str] = set()  # those that are shown only once, and have been
        self._warned: set[str] = set()  # the kinds of the warnings that were last shown

    def run(self, gangs: GangSource, request: Request) -> None:
        """Train, record how the run ends, and raise unless it succeeded."""
        with tracking.following(self.job.run, self.job.config, self.recorder):
            self._run(gangs, request)

    def _run(self, gangs: GangSource, request: Request) -> None:
        try:
            self._train(gangs, replace(request, on_wait=self._on_wait))
        except RunBusyError:
            raise  # The files are another driver's now.
        except RunStoppedError as error:
            reason = self.stops.reason() or str(error)
            self._record_stop(reason)
            message = f"Stopped{self._kept()}. {reason} Repeat the command to carry on."
            if self.stops.signals.first == signal.SIGINT:
                raise KeyboardInterrupt(message) from None
            raise RunStoppedError(message) from None
        except KeyboardInterrupt:
            self._record_stop("It was interrupted.")
            raise
        except OSError as error:
            explained = self.job.run.explain(error)
            self._finish("failed", explained)
            raise explained from error
        except BaseException as error:
            self._finish("failed", error)
            raise

    def tick(self, gpus: int) -> None:
        """Check the lease and keep the status fresh, while so many GPUs are held."""
        self.storage.check()
        self.stops.count_gpus(gpus)
        self.recorder.status["gpu_hours"] = round(self._earlier_gpu_hours + self.stops.gpu_hours, 6)
        if self.storage.is_idle and self.recorder.is_flush_due():
            self.storage.start(self._refresh)

    def show_warnings(self) -> None:
        """Show each warning as it comes to hold, and again at the end, where it would have scrolled away."""
        status = self.recorder.status
        for kind, text in status["warnings"].items():
            if kind not in self._warned or status["step"] == status["total_steps"]:
                say(f"Warning: {text}")
        self._warned = set(status["warnings"])

    def _refresh(self) -> None:
        self.held.check()
        self.recorder.flush()

    def allow_write(self, allow: Callable[[], None]) -> None:
        """Answer rank 0, once its events are stored. A driver that has lost the run never does."""

        def store_and_allow() -> None:
            self.held.check(now=True)
            self.recorder.flush()
            allow()

        self.storage.start(store_and_allow)

    def _train(self, gangs: GangSource, request: Request) -> None:
        """Make attempts until one succeeds. If a Spark of our own is lost, another is started."""
        while True:
            with gangs(request) as launcher, self.stops.signals.caught():
                suspects = Suspects(launcher)
                while launcher.is_alive():
                    if self._attempt(launcher, suspects, may_start_small=request.least is not None):
                        return
                    self._regroup(launcher, suspects)
            if not launcher.restarts:
                raise WorkerError("Spark has ended; its log has the reason. Repeat the command to carry on.")

    def _attempt(self, launcher: Launcher, suspects: Suspects, *, may_start_small: bool) -> bool:
        """Launch one gang, and tell whether the run is done."""
        suspects.see([])
        attempt = _Attempt(self, launcher, suspects.see)
        lost: WorkerLostError | GpuError | None = None
        try:
            outcome = attempt.run()
        except RunStoppedError:
            if self.stops.reason() or not attempt.is_growing:
                raise
        except WorkerLostError as error:
            lost = error
        except NoRoomError as error:
            if not self.recorder.has_begun:
                raise
            raise RunStoppedError(f"There is no room for the workers. {error}{suspects.summary()}") from None
        except LaunchError as error:
            if not self.recorder.has_begun:
                raise
            lost = WorkerLostError(f"The gang could not start again, though an earlier one did. {error}")
        except GpuError as error:
            if not (self.recorder.has_begun or may_start_small):
                raise
            lost = error
        else:
            self._conclude(outcome["metrics"], Standing(*outcome["standing"]), outcome.get("shortfall"))
            return True
        self.storage.call(lambda: self.held.check(now=True))
        if reason := self.stops.reason():
            raise RunStoppedError(reason)
        newest = self.storage.call(lambda: self.job.run.checkpoints.newest(say))
        self.job = replace(self.job, checkpoint=newest)
        if lost is not None:
            self._recover(lost, suspects)
        return False

    def _conclude(self, metrics: dict[str, float], standing: Standing, shortfall: str | None) -> None:
        """Record the end of a run whose model was exported, or say why not. `shortfall` is against an earlier model."""
        self.recorder.conclude(metrics, standing)
        unmet = goals_of(self.job.config, self.job.spec).unmet(metrics)
        unmet += [f"it fails require.no_worse_than, as {shortfall}"] if shortfall else []
        step = self.recorder.status["model_step"]
        earlier = f" The run still serves its model of step {step:,}." if step is not None else ""
        if standing.has_collapsed:
            raise CollapsedError(
                f"The model was not exported: it had learned, and then collapsed.{earlier} "
                f"{self.recorder.status['warnings']['chance']}"
            )
        if unmet:
            raise RequirementError(f"The model was not exported: {'; '.join(unmet)}.{earlier}")
        self.storage.call(lambda: self._record_end("succeeded"))

    def _recover(self, error: WorkerLostError | GpuError, suspects: Suspects) -> None:
        """Record the loss of a gang, and wait until the next may be launched."""
        lost = self._blame(error, suspects) if isinstance(error, GpuError) or error.crashed else error
        step = self.job.checkpoint.step if self.job.checkpoint else 0
        self.recorder.record(messages.Interrupted(str(lost), lost.rank))
        delay = self._retries.delay_after(lost, step)
        when = f", in {delay:.0f} s" if delay else ""
        say(f"{lost}\nLaunching again from step {step:,}{when}.")
        deadline = time.monotonic() + delay
        while time.monotonic() < deadline:
            self._on_wait()
            time.sleep(0.1)

    def _blame(self, crash: WorkerLostError | GpuError, suspects: Suspects) -> WorkerLostError:
        """Hold a crash against its executor, and give the loss that it counts as."""
        is_left_out = suspects.blame(crash, time.monotonic())
        if is_left_out:
            self._retries.forget_crashes()
        elif isinstance(crash, GpuError) and not self.recorder.has_begun:
            raise crash
        text = f"{crash}{suspects.location(crash.rank)}{suspects.summary()}"
        return WorkerLostError(text, crash.rank, crashed=not is_left_out)

    def _regroup(self, launcher: Launcher, suspects: Suspects) -> None:
        try:
            if launcher.is_alive():
                launcher.regroup()
        except UsageError as error:
            if launcher.is_alive():
                raise RunStoppedError(f"There is no room for the workers. {error}{suspects.summary()}") from None

    def _on_wait(self) -> None:
        """Keep the run's files fresh while no gang runs, and raise if the run should stop."""
        self.tick(0)
        # A budget counts only once a gang has begun.
        reason = self.stops.reason() if self.recorder.has_begun else self.stops.requested_reason()
        if reason:
            raise RunStoppedError(reason)

    def _record_stop(self, reason: str) -> None:
        self.recorder.status["interruption"] = reason
        self._finish("stopped")

    def _finish(self, state: str, error: BaseException | None = None) -> None:
        with contextlib.suppress(OSError, RunBusyError, RunStoppedError):  # The first error matters more.
            self.storage.call(lambda: self._record_end(state, error))

    def _kept(self) -> str:
        """Say what a stopped run has kept, in words that follow "Stopped"."""
        try:
            steps = self.storage.call(self.job.run.checkpoints.steps)
        except (OSError, RunStoppedError):
            return ", but storage does not answer, so the steps since the last stored checkpoint will be repeated"
        return f", with a checkpoint of step {steps[-1]:,}" if steps else ""

    def _record_end(self, state: str, error: BaseException | None = None) -> None:
        self.held.check(now=True)
        self.recorder.finish(state, error)
        if self.recorder.has_begun:
            with contextlib.suppress(OSError):  # `sparkdl-sync report` writes it again.
                page.write_in_run(self.job.run)


class _Attempt:
    """One launch of a gang. It turns the gang's messages into the run's records and the user's display."""

    def __init__(self, driver: Driver, launcher: Launcher, on_findings: Callable[[Sequence[Findings]], None]) -> None:
        self._on_findings = on_findings
        self._driver = driver
        self._launcher = launcher
        self._job = replace(driver.job, memory=launcher.memory)
        unit = f"{self._job.manifest.schema.unit}s"
        self._times: dict[int, dict[str, float | str]] = {}
        self._times_recorded_at = time.monotonic()
        self._display = TrainingDisplay(driver.recorder, unit, driver.live)
        self._pace = Pace(launcher.workers)
        self._hosts: list[str] = []
        self._gpus = 0
        self._has_stepped = False
        self._stop_asked_at: float | None = None
        self._grace_seconds: float = GRACE_SECONDS
        self.is_growing = False

    def run(self) -> dict[str, Any]:
        """Train until the gang ends, and give the first worker's result."""
        job = self._job
        paths = [job.dataset, job.run.root]
        if job.start_weights:
            paths.append(job.start_weights.file)
        if self._driver.recorder.has_begun:
            # What is remote was seen before, and is waited for if it is down now.
            paths = [path for path in paths if path.is_local]
        monitoring = Monitoring(
            job.config.recovery.stall_seconds,
            self._on_tick,
            self._on_beat,
            has_trained=lambda: self._driver.has_trained,
            on_write_request=self._driver.allow_write,
            on_findings=self._on_findings,
        )
        try:
            results = run_gang(self._launcher, job, self._on_message, paths, monitoring)
        finally:
            self._display.close()
            self._record_times()
        return dict(results[0])

    def _on_message(self, message: messages.Message) -> None:
        driver = self._driver
        if isinstance(message, messages.Notice) and message.once:
            if message.text in driver.notices:
                return
            driver.notices.add(message.text)
        self._display.show(message)
        if isinstance(message, messages.Event):
            driver.recorder.record(message)
        match message:
            case Cleared():
                self._pace = Pace(len(message.findings))
                driver.storage.call(lambda: self._begin(message.findings))
            case messages.StepTaken():
                self._has_stepped = True
                driver.has_trained = True
            case messages.Sharded():
                self._launcher.fewest = message.fewest_workers
                self._grace_seconds = GRACE_SECONDS + message.own_mb / _SLOW_MB_A_SECOND
            case messages.Validated():
                driver.show_warnings()
            case messages.CheckpointWritten() if message.step < driver.recorder.status["total_steps"]:
                self._grow_if_there_is_room()

    def _begin(self, findings: list[Findings]) -> None:
        """Record the start of the attempt. Until the preflight has passed, nothing in the run is changed."""
        driver = self._driver
        job = self._job
        self._hosts = [found.host for found in findings]
        self._gpus = sum(len(found.gpus) for found in findings)
        if "hdfs" in (job.dataset.scheme, job.run.root.scheme):
            driver.stops.expiry.watch(Expiry(*found.expiry) for found in findings if found.expiry)
        driver.held.check(now=True)
        identity.record(job.run, job.config, job.dataset, job.manifest.fingerprint)
        identity.record_definition(job.run, driver.definition, is_resumed=job.checkpoint is not None)
        driver.recorder.begin(job.checkpoint)

    def _grow_if_there_is_room(self) -> None:
        if not self.is_growing and (room := self._launcher.room()) > self._launcher.workers:
            self.is_growing = True
            say(f"There is room for {count(room, 'worker')} now; growing.")

    def _on_beat(self, rank: int, beat: messages.Beat) -> None:
        self._display.show(beat)  # A notebook's view is redrawn only when it is shown something.
        if beat.times["steps"] > 0:
            self._has_stepped = True
        self._pace.see(rank, beat, time.monotonic())
        self._driver.recorder.status["slow_workers"] = [
            {"rank": slow_rank, "host": self._hosts[slow_rank], "ratio": round(ratio, 1)}
            for slow_rank, ratio in self._pace.slow().items()
        ]
        work = {"micro_batches": beat.micro_batches, "busy_seconds": beat.busy_seconds}
        self._times[rank] = {**beat.times, **work, "host": self._hosts[rank]}
        if time.monotonic() - self._times_recorded_at > _TIMES_SECONDS:
            self._record_times()

    def _record_times(self) -> None:
        self._times_recorded_at = time.monotonic()
        if self._times and len(self._times) == len(self._hosts):
            self._driver.recorder.record(messages.TimesMeasured([self._times[rank] for rank in sorted(self._times)]))

    def _on_tick(self) -> bool:
        """Tell whether rank 0 should checkpoint and pause. Raise if the run must stop without waiting for that."""
        driver = self._driver
        driver.tick(self._gpus)
        reason = driver.stops.reason()
        # A spent budget still lets a gang take one step, so that repeating the command always makes progress.
        if not self._has_stepped:
            if driver.stops.requested_reason():
                raise RunStoppedError(reason)
        elif reason and self._stop_asked_at is None:
            self._stop_asked_at = time.monotonic()
            say(f"{reason} Writing a checkpoint before stopping.")
        elif self._stop_asked_at is not None and time.monotonic() - self._stop_asked_at > self._grace_seconds:
            raise RunStoppedError(reason)
        return bool(reason) or self.is_growing
