"""Writes checkpoints. Rank 0 writes a whole state, and each worker its own part of a sharded one."""

from __future__ import annotations

import contextlib
import functools
import json
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from torch import Tensor

from sparkdl_sync.config import schema
from sparkdl_sync.engine import nests, tensor_files
from sparkdl_sync.engine.comm.collective import Alone, gathered
from sparkdl_sync.engine.state import Saved, TrainState
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.errors import DivergedError, SparkdlError
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.runs.messages import CheckpointWritten, WriteRequest
from sparkdl_sync.schedule.memory import MOST_COPIED_MB


class _Budget(NamedTuple):
    """By default, checkpoints are as frequent as they can be while costing a share of the time."""

    share: float
    most_seconds: float


_OF_A_CORE = _Budget(0.01, 300)  # for a copy that is written in the background
_OF_THE_RUN = _Budget(0.03, 3600)  # for a state that is written from where it lies, while training waits
_LEAST_SECONDS = 10
_PARTS_WITH_BUFFERS = ("model", "buffers", "best/weights", "averaged/weights", "averaged/buffers")
_CHECKED_AT_ONCE = 2**22


class CheckpointWriter:
    """Rank 0's clock says when one is due."""

    def __init__(
        self, checkpoints: Checkpoints, settings: schema.Checkpoint, state: TrainState, worker: Worker
    ) -> None:
        self._checkpoints = checkpoints
        self._settings = settings
        self._state = state
        self._worker = worker
        self._writers = worker.collective if state.shards.is_divided else Alone()
        self._pool = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()
        self._last_saved: tuple[int, int] | None = None  # its step, and the step that it had validated
        self._interval = 0.0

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
        seconds = self._settings.every_seconds or max(self._interval, _LEAST_SECONDS)
        return self._writing is None and time.monotonic() - self._saved_at >= seconds

    def save(self, gather_seconds: float = 0) -> None:
        """Write the state, or start to write a copy. `gather_seconds` is what it took to bring the state here."""
        state = self._state
        position = (state.progress.step, state.progress.validated_step)
        if position == self._last_saved:
            return
        self.wait()
        self._saved_at = time.monotonic()
        self._last_saved = position
        saved = state.save()
        frozen = state.changing.frozen() if state.frozen_digests is None else {}
        # A buffer may hold infinities on purpose, as a mask does.
        masks = [name for name, b in state.model.named_buffers() if name in state.unbounded or not b.isnan().any()]
        unchecked = {f"{part}/{name}" for name in masks for part in _PARTS_WITH_BUFFERS}
        size = sum(tensor.nbytes for tensor in (*saved.tensors.values(), *frozen.values()))
        most_copied = MOST_COPIED_MB * 2**20 if self._worker.processor.is_cuda else tensor_files.SMALL_BYTES
        if self._writers.size > 1 or size > most_copied:
            with self._worker.heartbeat.checkpointing():
                self._write(saved, frozen, unchecked, _OF_THE_RUN, time.monotonic, gather_seconds)
            self._saved_at = time.monotonic()
            return
        saved = saved._replace(tensors=_copied(saved.tensors))
        write = functools.partial(self._write, saved, _copied(frozen), unchecked, _OF_A_CORE, time.thread_time)
        self._writing = self._pool.submit(write, gather_seconds + time.monotonic() - self._saved_at)

    def wait(self) -> None:
        """Wait until the checkpoint in flight is written."""
        if self._writing is not None:
            with self._worker.heartbeat.checkpointing():
                self._writing.result()
            self._writing = None

    def _write(
        self,
        saved: Saved,
        frozen: dict[str, Tensor],
        unchecked: set[str],
        budget: _Budget,
        clock: Callable[[], float],
        seconds_so_far: float,
    ) -> None:
        if self._state.frozen_digests is None:
            self._state.frozen_digests = self._write_frozen(frozen)
        step = saved.values["step"]
        started = clock()
        # A loss is measured before its step's update, so a finite one does not vouch for the weights.
        if not all(_is_finite(tensor) for name, tensor in saved.tensors.items() if name not in unchecked):
            raise DivergedError(f"The weights are not finite after step {step}. Start a new run with a lower lr.base.")
        # A resume repeats no step before its checkpoint, so the driver must have stored their events.
        self._ask_to_write()
        own = self._own(saved.tensors)
        digest = tensor_files.write(self._checkpoints.tensors_file(step, self._writers.rank), own)
        digests, described = zip(*self._from_all([digest, saved.values["parts"]]), strict=True)
        if not self._worker.is_first:
            return
        parts = {name: functools.reduce(nests.merged, (each[name] for each in described)) for name in described[0]}
        values = saved.values | {"parts": parts}
        best = self._checkpoints.commit(step, digests, values, self._settings.keep, self._state.frozen_digests)
        self._interval = min((seconds_so_far + clock() - started) / budget.share, budget.most_seconds)
        self._worker.send(CheckpointWritten(step, best))

    def _write_frozen(self, frozen: dict[str, Tensor]) -> list[str]:
        if not any(self._from_all(bool(frozen))):
            return []
        self._ask_to_write()
        own = self._own(frozen)
        digest = self._checkpoints.write_frozen(functools.partial(tensor_files.pieces, own)) if own else None
        return list(filter(None, self._from_all(digest)))

    def _ask_to_write(self) -> None:
        """The other workers wait for rank 0 in `_own`."""
        if self._worker.is_first:
            self._worker.send(WriteRequest())

    def _own(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of the workers that keep a tensor, the first writes it."""
        taken = {name for names in self._from_all(list(tensors))[: self._writers.rank] for name in names}
        return {name: tensor for name, tensor in tensors.items() if name not in taken}

    def _from_all(self, own: Any) -> list[Any]:
        contents = gathered(self._writers, json.dumps(own).encode(), self._worker.processor.device, "checkpoint")
        return list(map(json.loads, contents))


def _copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: nests.snapshot(tensor) for name, tensor in tensors.items()}


def _is_finite(tensor: Tensor) -> bool:
    return all(piece.isfinite().all() for piece in tensor.reshape(-1).split(_CHECKED_AT_ONCE))
