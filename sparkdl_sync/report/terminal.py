"""Shows a gang's messages to the person who is watching it."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

from tqdm import tqdm

from sparkdl_sync.cluster.launch.control import Cleared, Output
from sparkdl_sync.console import Progress, count, say
from sparkdl_sync.report.notebook import LiveView
from sparkdl_sync.report.page import shown
from sparkdl_sync.runs import messages
from sparkdl_sync.runs.recorder import Recorder

# Every survivor of a lost worker prints this. The driver reports the cause instead.
_HOROVOD_PEER_ERROR = "Horovod background loop uncaught exception"
_METRICS_LEFT_OUT = ("val_top5", "val_count", "val_mse")
_VALIDATION_LINE_SECONDS = 1


def show_output(message: messages.Message) -> None:
    """Print a message if it is a worker's output or a notice."""
    if isinstance(message, Output) and _HOROVOD_PEER_ERROR not in message.text:
        say(f"[rank {message.rank}] {message.text}")
    elif isinstance(message, messages.Notice):
        say(message.text)


def metrics_line(metrics: Mapping[str, float]) -> str:
    """List metrics and their values on one line."""
    return ", ".join(f"{name} {shown(name, value)}" for name, value in metrics.items())


class TrainingDisplay:
    """Shows one attempt's progress: in a notebook's live view if there is one, and otherwise in the terminal."""

    def __init__(self, recorder: Recorder, unit: str, live: LiveView | None) -> None:
        self._recorder = recorder
        self._workers = 0
        self._unit = unit
        self._live = live
        self._joined = 0
        self._samples_done = 0
        self._features_bar: Progress | None = None
        self._training_bar: Progress | None = None
        self._started_at = time.monotonic()
        self._validation_shown_at = 0.0

    def show(self, message: messages.Message) -> None:
        """Show what a message means to the user, if anything."""
        show_output(message)
        if self._live:
            self._live.show(message)
            return
        match message:
            case Cleared():
                self._workers = len(message.findings)
            case messages.WorkerJoined():
                self._show_worker(message)
            case messages.ComputingFeatures():
                self._features_bar = self._features_bar or Progress("Computing features", message.total, "images")
                self._features_bar.update(min(message.done, message.total))
            case messages.StepTaken():
                self._show_step(message)
            case messages.BatchGrown():
                say(f"The batch grows to {message.batch_size:,} after step {message.step:,}.")
            case messages.StoppedEarly():
                say(f"Stopping after step {message.step:,}: its validations promise no gain.")
            case messages.Evaluating() if self._training_bar:
                self._training_bar.update(self._samples_done, f"validating, {message.done:,} {self._unit} done")
            case messages.Validated():
                self._show_validation(message)

    def close(self) -> None:
        """End the progress bars, or draw the live view a last time."""
        for bar in (self._training_bar, self._features_bar):
            if bar:
                bar.close()
        if self._live:
            self._live.draw()

    @property
    def _total_steps(self) -> int:
        return int(self._recorder.status["total_steps"])

    def _epoch_of(self, step: int) -> int:
        return math.ceil(self._recorder.geometry.epochs_after(step))

    def _show_worker(self, worker: messages.WorkerJoined) -> None:
        self._joined += 1
        if self._joined == self._workers:
            processors = "GPUs" if worker.device == "cuda" else "CPUs"
            say(f"{count(self._workers, 'worker')} joined on {processors}; the back end is {worker.backend}.")

    def _show_step(self, taken: messages.StepTaken) -> None:
        geometry = self._recorder.geometry
        self._samples_done = geometry.samples_after(taken.step)
        if self._training_bar is None:
            self.close()
            total = geometry.samples_after(self._total_steps)
            self._training_bar = Progress("Training", total, self._unit, self._samples_done)
        note = f"epoch {taken.epoch}/{self._epoch_of(self._total_steps)}, loss {taken.train_loss:.3f}"
        self._training_bar.update(self._samples_done, note)

    def _show_validation(self, validated: messages.Validated) -> None:
        """Print a validation's metrics. Where epochs are very short, some are passed over, but never the last."""
        now = time.monotonic()
        if now - self._validation_shown_at <= _VALIDATION_LINE_SECONDS and validated.step != self._total_steps:
            return
        self._validation_shown_at = now
        epoch = f"{self._epoch_of(validated.step)}/{self._epoch_of(self._total_steps)}"
        metrics = {name: value for name, value in validated.metrics.items() if name not in _METRICS_LEFT_OUT}
        elapsed = tqdm.format_interval(now - self._started_at)
        say(f"Epoch {epoch}, step {validated.step:,}: {metrics_line(metrics)} ({elapsed})")
