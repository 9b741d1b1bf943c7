"""Writes checkpoints in the background."""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import Future, ThreadPoolExecutor

import safetensors.torch
from torch import Tensor

from sparkdl_sync.config import schema
from sparkdl_sync.engine.state import Saved, TrainState
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.errors import DivergedError, SparkdlError
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.runs.messages import CheckpointWritten, WriteRequest

# By default checkpoints are as frequent as they can be while taking this part of one core's time.
_SHARE_OF_A_CORE = 0.01
_LEAST_SECONDS = 10
_MOST_SECONDS = 300
_PARTS_WITH_BUFFERS = ("model", "buffers", "best/weights", "averaged/weights", "averaged/buffers")


class CheckpointWriter:
    """Rank 0 alone writes, by its own clock."""

    def __init__(self, checkpoints: Checkpoints, settings: schema.Checkpoint, worker: Worker) -> None:
        self._checkpoints = checkpoints
        self._settings = settings
        self._worker = worker
        self._pool = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()
        self._last_saved: tuple[int, int] | None = None  # its step, and the step that it had validated
        self._cost_seconds = 0.0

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
        """Tell whether the settings ask for a checkpoint now. It raises if the last one failed."""
        if self._writing is not None and self._writing.done():
            self.wait()
        steps = self._settings.every_steps
        if steps and step % steps == 0:
            return True
        affordable = min(max(self._cost_seconds / _SHARE_OF_A_CORE, _LEAST_SECONDS), _MOST_SECONDS)
        seconds = self._settings.every_seconds or affordable
        return self._writing is None and time.monotonic() - self._saved_at >= seconds

    def save(self, state: TrainState, gather_seconds: float = 0) -> None:
        """Copy the state, and start to write it. `gather_seconds` is what it took to bring the state here."""
        position = (state.progress.step, state.progress.validated_step)
        if position == self._last_saved:
            return
        self.wait()
        self._saved_at = time.monotonic()
        self._last_saved = position
        saved = state.save()
        # A buffer may hold infinities on purpose, as a mask does.
        masks = [name for name, b in state.model.named_buffers() if name in state.unbounded or not b.isnan().any()]
        unchecked = {f"{part}/{name}" for name in masks for part in _PARTS_WITH_BUFFERS}
        seconds = gather_seconds + time.monotonic() - self._saved_at
        frozen = {} if state.frozen_digest else state.changing.frozen()
        self._writing = self._pool.submit(self._write, state, saved, frozen, unchecked, seconds)

    def wait(self) -> None:
        """Wait until the checkpoint in flight is written."""
        if self._writing is not None:
            with self._worker.heartbeat.checkpointing():
                self._writing.result()
            self._writing = None

    def _write(
        self, state: TrainState, saved: Saved, frozen: dict[str, Tensor], unchecked: set[str], seconds_so_far: float
    ) -> None:
        if frozen:
            self._worker.send(WriteRequest())
            state.frozen_digest = self._checkpoints.write_frozen(safetensors.torch.save(frozen))
        step = saved.values["step"]
        started = time.thread_time()
        # A loss is measured before its step's update, so a finite one does not vouch for the weights.
        if not all(tensor.isfinite().all() for name, tensor in saved.tensors.items() if name not in unchecked):
            raise DivergedError(f"The weights are not finite after step {step}. Start a new run with a lower lr.base.")
        data = safetensors.torch.save(saved.tensors)
        # A resume repeats no step before its checkpoint, so the driver must have stored their events.
        self._worker.send(WriteRequest())
        best = self._checkpoints.write(step, data, saved.values, self._settings.keep, state.frozen_digest)
        self._cost_seconds = seconds_so_far + time.thread_time() - started
        self._worker.send(CheckpointWritten(step, best))
