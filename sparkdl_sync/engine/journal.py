"""Reports each step's loss and rate, a few steps at a time, because reading a loss makes a GPU wait."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from sparkdl_sync.engine.state import RunProgress
from sparkdl_sync.errors import DivergedError
from sparkdl_sync.runs.messages import Send, StepTaken
from sparkdl_sync.schedule.steps import Step

_SECONDS = 0.5


class Outcome(NamedTuple):
    step: Step
    rate: float
    # A sum and a divisor for each logged value, the mean loss, and any squared norms for NoiseScale.add.
    numbers: Tensor


class Journal:
    """Keeps a run's progress up to date with its losses and its noise."""

    def __init__(
        self, progress: RunProgress, epoch_samples: int, micro_batch: int, send: Send, logged: Sequence[str] = ()
    ) -> None:
        self._logged = [f"train_{name}" for name in logged]
        self._progress = progress
        self._epoch_samples = epoch_samples
        self._micro_batch = micro_batch
        self._send = send
        self._pending: list[Outcome] = []
        self._flushed = 0.0

    def add(self, outcomes: list[Outcome]) -> None:
        """Take some steps' outcomes, which are read later."""
        self._pending += outcomes
        if time.monotonic() - self._flushed > _SECONDS:
            self.flush()

    def flush(self) -> None:
        """Read and report all the outcomes so far. It raises on a loss that is not finite."""
        pending = self._pending
        self._pending = []
        self._flushed = time.monotonic()
        values = iter(torch.cat([outcome.numbers for outcome in pending]).tolist() if pending else ())
        for step, rate, numbers in pending:
            pairs = {name: (next(values), next(values)) for name in self._logged}
            logged = {name: total / divisor for name, (total, divisor) in pairs.items() if divisor}
            self._record(step, rate, logged, *islice(values, len(numbers) - 2 * len(pairs)))

    def epoch_means(self) -> dict[str, float]:
        """Give the mean loss of the current epoch so far, and the mean of each logged value."""
        self.flush()
        samples = (self._progress.samples_seen - 1) % self._epoch_samples + 1
        logged = {name: total / counted for name, (total, counted) in self._progress.epoch_logged.items()}
        return {"train_loss": self._progress.epoch_loss / samples} | logged

    def _record(self, step: Step, rate: float, logged: dict[str, float], loss: float, *squared_norms: float) -> None:
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss became {loss} at step {step.number}, with a learning rate of {rate:.3g}. "
                "Start a new run with a lower lr.base or a longer lr.warmup_epochs."
            )
        if step.samples_before % self._epoch_samples == 0:
            self._progress.epoch_loss = 0.0
            self._progress.epoch_logged = {}
        self._progress.epoch_loss += loss * step.samples
        for name, value in logged.items():
            total, counted = self._progress.epoch_logged.get(name, (0.0, 0))
            self._progress.epoch_logged[name] = (total + value * step.samples, counted + step.samples)
        noise_scale = None
        if squared_norms:
            of_micro_batch, of_step = squared_norms
            self._progress.noise.add(self._micro_batch, of_micro_batch, step.batch_size, of_step)
            noise_scale = self._progress.noise.value or None
        self._send(StepTaken(step.number, step.epoch + 1, rate, loss, noise_scale, logged or None))
