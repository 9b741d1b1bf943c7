"""Keeps status.json and events.jsonl up to date from the workers' events."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Any

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.runs.checkpoints import Checkpoint
from sparkdl_sync.runs.events import Event, EventLog
from sparkdl_sync.runs.folder import FORMAT_VERSION, RunFolder
from sparkdl_sync.schedule.steps import Geometry

_STORED = ("attempt", "worker", "step", "growth", "validation", "checkpoint", "times", "interruption", "end")


class Recorder:
    def __init__(self, folder: RunFolder, config: RunConfig, geometry: Geometry) -> None:
        """Nothing is written before `begin`. `geometry` and the status follow a batch that grows."""
        self._folder = folder
        self._config = config
        self.geometry = geometry
        self._pending: list[Event] = []
        self._interval = 0.5 if folder.root.is_local else 10.0
        self._flushed = 0.0
        self._log = EventLog(folder.events_file)
        self.has_begun = False
        earlier = folder.status() if folder.is_started() else {}
        self.status: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "state": "running",
            "step": 0,
            "total_steps": geometry.total_steps(config.epochs, config.max_steps),
            "epoch": 0,
            "attempts": earlier.get("attempts", 0),
            "backend": None,
            "workers": [],
            "slow_workers": [],
            "metrics": {},
            "best_step": earlier.get("best_step"),
            "gpu_hours": earlier.get("gpu_hours", 0.0),
            "interruption": earlier.get("interruption"),
            "error": None,
        }

    def begin(self, checkpoint: Checkpoint | None) -> None:
        """Start an attempt that continues from a checkpoint."""
        self.flush()
        status = self.status
        step, validated = (checkpoint.step, checkpoint.values["validated_step"]) if checkpoint else (0, 0)
        status["metrics"] = self._log.rewind(step, validated)
        self.has_begun = True
        self._follow(checkpoint.growth if checkpoint else ())
        status.update(step=step, epoch=int(self.geometry.epochs_after(step)), workers=[], slow_workers=[])
        status["attempts"] += 1
        self.record({"kind": "attempt", "attempt": status["attempts"], "from_step": step})
        self.flush()

    def record(self, event: Event) -> None:
        status = self.status
        kind = event["kind"]
        if kind == "worker":
            worker = {key: event[key] for key in ("rank", "host", "pid", "device", "gpu")}
            status["workers"] = sorted([*status["workers"], worker], key=lambda known: known["rank"])
            status["backend"] = event["backend"]
        elif kind == "step":
            status.update(step=event["step"], epoch=int(self.geometry.epochs_after(event["step"])))
            status["metrics"] = status["metrics"] | {"train_loss": event["train_loss"]}
        elif kind == "growth":
            self._follow([*self.geometry.growth, (event["step"], event["batch_size"])])
        elif kind == "validation":
            status["metrics"] = event["metrics"]
        elif kind == "checkpoint":
            status["best_step"] = event["best_step"]
        elif kind == "interruption":
            status.update(interruption=event["reason"], workers=[])
        if kind in _STORED:
            self._pending.append({"time": round(time.time(), 3)} | {k: v for k, v in event.items() if k != "from"})

    def _follow(self, growth: Iterable[Sequence[int]]) -> None:
        self.geometry = self.geometry.grown(growth)
        self.status["total_steps"] = self.geometry.total_steps(self._config.epochs, self._config.max_steps)

    def tick(self) -> None:
        if time.monotonic() - self._flushed >= self._interval:
            self.flush()

    def finish(self, state: str, error: str | None = None) -> None:
        self.status.update(state=state, error=error)
        self.record({"kind": "end", "state": state, "error": error})
        self.flush(merge=True)

    def flush(self, *, merge: bool = False) -> None:
        if not self.has_begun:
            return
        if self._pending:
            self._log.add(self._pending)
            self._pending.clear()
        if merge:
            self._log.merge()
        self.status["updated"] = round(time.time(), 3)
        self._folder.status_file.write_json(self.status)
        self._flushed = time.monotonic()
