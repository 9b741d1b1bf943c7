"""Reports each step's loss and rate, a few at a time, because reading a loss makes a GPU wait."""

from __future__ import annotations

import math
import time
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.errors import DivergedError
from sparkdl_sync.runs.messages import (
    Send,
    StepTaken,
)
from sparkdl_sync.schedule.steps import Step

_SECONDS = 0.5


class Outcome(NamedTuple):
    step: Step
    rate: float
    numbers: Tensor  # the mean loss; then, where the noise was measured, the two squared norms of NoiseScale.add


class Journal:
    def __init__(self, state: TrainState, epoch_samples: int, micro_batch: int, emit: Send) -> None:
        self._state = state
        self._epoch_samples = epoch_samples
        self._micro_batch = micro_batch
        self._emit = emit
        self._pending: list[Outcome] = []
        self._flushed = 0.0

    def add(self, outcomes: list[Outcome]) -> None:
        self._pending += outcomes
        if time.monotonic() - self._flushed > _SECONDS:
            self.flush()

    def flush(self) -> None:
        """Bring the state's loss and noise up to date. It raises on a loss that is not finite."""
        pending = self._pending
        self._pending = []
        self._flushed = time.monotonic()
        read = iter(torch.cat([outcome.numbers for outcome in pending]).tolist() if pending else ())
        for step, rate, numbers in pending:
            loss, *squares = islice(read, len(numbers))
            if not math.isfinite(loss):
                raise DivergedError(
                    f"The loss became {loss} at step {step.number}, with a learning rate of {rate:.3g}. "
                    "Start a new run with a lower lr.base or a longer lr.warmup_epochs."
                )
            if step.samples_before % self._epoch_samples == 0:
                self._state.epoch_loss = 0.0
            self._state.epoch_loss += loss * step.samples
            if squares:
                self._state.noise.add(self._micro_batch, squares[0], step.batch_size, squares[1])
            noise = (self._state.noise.value or None) if squares else None
            self._emit(StepTaken(step.number, step.epoch + 1, rate, loss, noise))

    def epoch_mean(self) -> float:
        self.flush()
        return self._state.epoch_loss / ((self._state.samples_seen - 1) % self._epoch_samples + 1)
