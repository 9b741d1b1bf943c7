"""Keeps status.json and events.jsonl up to date from a run's events."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.formats.migrations import statuses
from sparkdl_sync.runs import messages
from sparkdl_sync.runs.checkpoints import Checkpoint
from sparkdl_sync.runs.diagnosis import Diagnosis, Standing
from sparkdl_sync.runs.events import EventLog, StoredEvent, read_events
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.storage import Location

_LOCAL_FLUSH_SECONDS = 0.5
_REMOTE_FLUSH_SECONDS = 10.0


def flush_seconds(run: Location) -> float:
    """Give the time between two writes of a run's status."""
    return _LOCAL_FLUSH_SECONDS if run.is_local else _REMOTE_FLUSH_SECONDS


def new_status(earlier: dict[str, Any]) -> dict[str, Any]:
    """Give the status with which a driver begins, after any `earlier` one."""
    return {
        "format_version": statuses.VERSION,
        "state": "running",
        "step": 0,
        "total_steps": 0,
        "epoch": 0,
        "attempts": earlier.get("attempts", 0),
        "backend": None,
        "traffic": {},
        "workers": [],
        "slow_workers": [],
        "metrics": {},  # those of the exported model, and the latest until there is one
        "model_step": None,
        "latest_metrics": {},
        "positive": None,
        "warnings": {},
        "best_step": earlier.get("best_step"),
        "stopped_early": False,
        "gpu_hours": earlier.get("gpu_hours", 0.0),
        "interruption": earlier.get("interruption"),
        "error": None,
        "error_kind": None,
        "started": earlier.get("started") if earlier else _now(),
        "updated": _now(),
    }


def note_gang(status: dict[str, Any], message: messages.Message) -> None:
    """Bring a status up to date with a message about the gang itself."""
    match message:
        case messages.WorkerJoined():
            worker = {name: getattr(message, name) for name in ("rank", "host", "pid", "device", "gpu")}
            status["workers"] = sorted([*status["workers"], worker], key=lambda known: known["rank"])
            status["backend"] = message.backend
        case messages.TrafficKnown():
            status["traffic"] = dict(vars(message))
        case messages.Interrupted():
            status.update(interruption=message.reason, workers=[])


def ending(state: str, error: BaseException | None = None) -> dict[str, Any]:
    """Give the keys of a status that say how a run has ended."""
    kind = error and (error.kind if isinstance(error, SparkdlError) else SparkdlError.kind)
    return {"state": state, "error": error and str(error), "error_kind": kind}


class Recorder:
    """Writes a run's status and history, but nothing before `begin`. `geometry` follows a batch that grows.

    One thread may record while another flushes.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: RunConfig,
        geometry: Geometry,
        positive: str | None,
        *,
        should_be_accurate: bool,
    ) -> None:
        self._folder = folder
        self._new_diagnosis = functools.partial(Diagnosis, config, should_be_accurate=should_be_accurate)
        self._diagnosis = self._new_diagnosis()
        self._config = config
        self.geometry = geometry
        self._pending: list[StoredEvent] = []
        self._flush_seconds = flush_seconds(folder.root)
        self._flushed_at = 0.0
        self._log = EventLog(folder.events_file)
        self.has_begun = False
        self.listeners: list[Callable[[StoredEvent], None]] = []
        self.status = new_status(folder.status() if folder.is_started() else {})
        self.status.update(total_steps=geometry.total_steps(config.epochs, config.max_steps), positive=positive)

    def begin(self, checkpoint: Checkpoint | None) -> None:
        """Start an attempt that continues from a checkpoint, or from the start."""
        self.flush()
        step = checkpoint.step if checkpoint else 0
        validated_step = checkpoint.values["validated_step"] if checkpoint else 0
        self.status.update(statuses.of_model(self._folder.model))
        self._set_metrics(self._log.rewind(step, validated_step))
        self._diagnosis = self._new_diagnosis()
        for event in read_events(self._folder.events_file) if checkpoint else ():
            self._diagnosis.see(event)
        self.has_begun = True
        self._set_growth(checkpoint.growth if checkpoint else ())
        self._set_step(step)
        self.status.update(workers=[], slow_workers=[])
        self.status["attempts"] += 1
        self.record(messages.AttemptStarted(self.status["attempts"], from_step=step))
        self.flush()

    def record(self, event: messages.Event) -> None:
        """Bring the status up to date with an event, and keep the event for the next flush."""
        status = self.status
        note_gang(status, event)
        match event:
            case messages.StepTaken():
                self._set_step(event.step)
                self._set_metrics(status["latest_metrics"] | {"train_loss": event.train_loss})
            case messages.BatchGrown():
                self._set_growth([*self.geometry.growth, (event.step, event.batch_size)])
            case messages.Validated():
                self._set_metrics(event.metrics)
            case messages.StoppedEarly():
                status.update(stopped_early=True, total_steps=event.step)
            case messages.CheckpointWritten():
                status["best_step"] = event.best_step
        stored = event.stored()
        self._diagnosis.see(stored)
        status["warnings"] = self._diagnosis.warnings
        self._pending.append(timed := {"time": _now()} | stored)
        for listener in self.listeners:
            listener(timed)

    def conclude(self, metrics: dict[str, float], standing: Standing) -> None:
        """Take in how the weights to export have validated. They need not be the last."""
        self._set_metrics(metrics)
        self._diagnosis.judge(standing)
        self.status["warnings"] = self._diagnosis.warnings

    def finish(self, state: str, error: BaseException | None = None) -> None:
        """Record the state in which the run ends, and the error if it has failed."""
        self.status.update(statuses.of_model(self._folder.model) | ending(state, error))
        self.record(messages.Ended(state, self.status["error"]))
        self.flush(merge=True)

    def is_flush_due(self) -> bool:
        """Tell whether the last flush was long enough ago for another."""
        return time.monotonic() - self._flushed_at >= self._flush_seconds

    def flush(self, *, merge: bool = False) -> None:
        """Write the pending events and the status. With `merge`, the history ends up in one file."""
        if not self.has_begun:
            return
        # The status is copied first, so that it is never ahead of the stored events.
        status = self.status.copy()
        if events := self._pending.copy():
            self._log.add(events)
            del self._pending[: len(events)]
        if merge:
            self._log.merge()
        self.status["updated"] = _now()
        self._folder.status_file.write_json(status | {"updated": self.status["updated"]})
        self._flushed_at = time.monotonic()

    def _set_metrics(self, latest: dict[str, float]) -> None:
        self.status["latest_metrics"] = latest
        if self.status["model_step"] is None:
            self.status["metrics"] = latest

    def _set_step(self, step: int) -> None:
        self.status.update(step=step, epoch=int(self.geometry.epochs_after(step)))

    def _set_growth(self, growth: Iterable[Sequence[int]]) -> None:
        self.geometry = self.geometry.grown(growth)
        self.status["total_steps"] = self.geometry.total_steps(self._config.epochs, self._config.max_steps)


def _now() -> float:
    return round(time.time(), 3)
