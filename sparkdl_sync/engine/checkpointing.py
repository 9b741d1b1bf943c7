"""Writes checkpoints in the background."""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import safetensors.torch
from torch import Tensor

from sparkdl_sync.config import schema
from sparkdl_sync.engine.heartbeat import Heartbeat
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.errors import DivergedError, SparkdlError
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.runs.messages import (
    CheckpointWritten,
    Send,
    WriteRequest,
)

# By default checkpoints are as frequent as they can be while taking this part of one core's time.
_SHARE = 0.01
_LEAST_SECONDS = 10
_MOST_SECONDS = 300


class CheckpointWriter:
    """Rank 0 alone writes, by its own clock."""

    def __init__(self, checkpoints: Checkpoints, settings: schema.Checkpoint, heartbeat: Heartbeat, emit: Send) -> None:
        self._checkpoints = checkpoints
        self._settings = settings
        self._heartbeat = heartbeat
        self._emit = emit
        self._pool = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()
        self._saved = (-1, -1)
        self._cost = 0.0
        self._masks: set[str] = set()  # buffers, which may hold infinities on purpose

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        """Finish the checkpoint in flight. After a loss that is not finite, it is the last good one."""
        if error is None:
            self.wait()
        elif isinstance(error, SparkdlError):
            with contextlib.suppress(SparkdlError, OSError):
                self.wait()

    def is_due(self, step: int) -> bool:
        """It raises if the last one failed. One that is due by time waits for the last to be written."""
        if self._writing is not None and self._writing.done():
            self.wait()
        steps = self._settings.every_steps
        seconds = self._settings.every_seconds or min(max(self._cost / _SHARE, _LEAST_SECONDS), _MOST_SECONDS)
        by_time = self._writing is None and time.monotonic() - self._saved_at >= seconds
        return by_time or bool(steps and step % steps == 0)

    def save(self, state: TrainState, spent: float = 0) -> None:
        """`spent` is the seconds that it took to gather the state."""
        if self._saved == (state.step, state.validated_step):
            return
        self.wait()
        self._saved_at = time.monotonic()
        self._saved = (state.step, state.validated_step)
        tensors, values = state.save()
        masks = [name for name, b in state.model.named_buffers() if name in state.unbounded or not b.isnan().any()]
        self._masks = {f"{part}/{name}" for name in masks for part in ("model", "buffers")}
        spent += time.monotonic() - self._saved_at
        self._writing = self._pool.submit(self._write, tensors, values, spent)

    def wait(self) -> None:
        if self._writing is not None:
            with self._heartbeat.checkpointing():
                self._writing.result()
            self._writing = None

    def _write(self, tensors: dict[str, Tensor], values: dict[str, Any], copy_seconds: float) -> None:
        step = values["step"]
        started = time.thread_time()
        # A loss is measured before its step's update, so a finite one does not vouch for the weights.
        if not all(tensor.isfinite().all() for name, tensor in tensors.items() if name not in self._masks):
            raise DivergedError(f"The weights are not finite after step {step}. Start a new run with a lower lr.base.")
        data = safetensors.torch.save(tensors)
        # A resume repeats no step before its checkpoint, so the driver must have stored their events.
        self._emit(WriteRequest())
        best = self._checkpoints.write(step, data, values, self._settings.keep)
        self._cost = copy_seconds + time.thread_time() - started
        self._emit(CheckpointWritten(step=step, best_step=best))
