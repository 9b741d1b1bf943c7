"""Shows a training's events to the person watching it."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

from tqdm import tqdm

from sparkdl_sync.console import Progress, count, say
from sparkdl_sync.driver.gangs import show_output
from sparkdl_sync.report.notebook import LiveView
from sparkdl_sync.report.page import shown
from sparkdl_sync.runs.events import Event
from sparkdl_sync.runs.recorder import Recorder


def metrics_line(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {shown(name, value)}" for name, value in metrics.items())


class TrainingDisplay:
    def __init__(self, recorder: Recorder, workers: int, unit: str, live: LiveView | None) -> None:
        self._recorder = recorder
        self._unit = unit
        self._live = live
        self._said = 0.0
        self._extraction: Progress | None = None
        self._done = 0
        self._workers = workers
        self._absent = workers
        self._progress: Progress | None = None
        self._started = time.monotonic()

    def show(self, event: Event) -> None:
        show_output(event)
        kind = event["kind"]
        geometry = self._recorder.geometry
        steps = self._recorder.status["total_steps"]
        epochs = math.ceil(geometry.epochs_after(steps))
        if self._live:
            self._live.show(event)
        elif kind == "extracting":
            self._extraction = self._extraction or Progress("Computing features", event["total"], "images")
            self._extraction.update(min(event["done"], event["total"]))
        elif kind == "worker":
            self._absent -= 1
            if not self._absent:
                processors = "GPUs" if event["device"] == "cuda" else "CPUs"
                say(f"{count(self._workers, 'worker')} joined on {processors}; the back end is {event['backend']}.")
        elif kind == "step":
            if self._progress is None:
                self.close()
                total = geometry.samples_after(steps)
                done = geometry.samples_after(event["step"])
                self._progress = Progress("Training", total, self._unit, done)
            self._done = event["step"]
            note = f"epoch {event['epoch']}/{epochs}, loss {event['train_loss']:.3f}"
            self._progress.update(geometry.samples_after(self._done), note)
        elif kind == "growth":
            say(f"The batch grows to {event['batch_size']:,} after step {event['step']:,}.")
        elif kind == "evaluating" and self._progress:
            self._progress.update(geometry.samples_after(self._done), f"validating, {event['done']:,} images done")
        elif kind == "validation" and (time.monotonic() - self._said > 1 or event["step"] == steps):
            self._said = time.monotonic()
            epoch = math.ceil(geometry.epochs_after(event["step"]))
            metrics = {name: value for name, value in event["metrics"].items() if name not in ("val_top5", "val_count")}
            elapsed = tqdm.format_interval(time.monotonic() - self._started)
            say(f"Epoch {epoch}/{epochs}, step {event['step']:,}: {metrics_line(metrics)} ({elapsed})")

    def close(self) -> None:
        for progress in filter(None, (self._progress, self._extraction)):
            progress.close()
        if self._live:
            self._live.draw()
