"""Reports each step's loss and rate, a few steps at a time, because reading a loss makes a GPU wait."""

from __future__ import annotations

import math
import time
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
    numbers: Tensor  # the mean loss; then, where the noise was measured, the two squared norms of NoiseScale.add


class Journal:
    """Keeps a run's progress up to date with its losses and its noise."""

    def __init__(self, progress: RunProgress, epoch_samples: int, micro_batch: int, send: Send) -> None:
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
            self._record(step, rate, *islice(values, len(numbers)))

    def epoch_mean(self) -> float:
        """Give the mean loss of the current epoch so far."""
        self.flush()
        samples = (self._progress.samples_seen - 1) % self._epoch_samples + 1
        return self._progress.epoch_loss / samples

    def _record(self, step: Step, rate: float, loss: float, *squared_norms: float) -> None:
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss became {loss} at step {step.number}, with a learning rate of {rate:.3g}. "
                "Start a new run with a lower lr.base or a longer lr.warmup_epochs."
            )
        if step.samples_before % self._epoch_samples == 0:
            self._progress.epoch_loss = 0.0
        self._progress.epoch_loss += loss * step.samples
        noise_scale = None
        if squared_norms:
            of_micro_batch, of_step = squared_norms
            self._progress.noise.add(self._micro_batch, of_micro_batch, step.batch_size, of_step)
            noise_scale = self._progress.noise.value or None
        self._send(StepTaken(step.number, step.epoch + 1, rate, loss, noise_scale))
