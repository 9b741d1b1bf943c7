"""Measures a model on a split, counting every sample once for any number of workers."""

from __future__ import annotations

import contextlib
import time

import torch
from torch import Tensor, nn

from sparkdl_sync.engine.buffer_slots import unchanged_buffers
from sparkdl_sync.engine.comm import exact
from sparkdl_sync.engine.comm.collective import Collective
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.feed import Batches
from sparkdl_sync.engine.heartbeat import Heartbeat
from sparkdl_sync.engine.task import Measurement, Task
from sparkdl_sync.runs.messages import (
    Evaluating,
    Send,
)
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.order import evaluation_share
from sparkdl_sync.tasks.inputs import seed_generators
from sparkdl_sync.tasks.own.custom import metric_value


class Evaluator:
    def __init__(
        self, task: Task, feed: Batches, batch_size: int, collective: Collective, processor: Processor, emit: Send
    ) -> None:
        self._task = task
        self._feed = feed
        self._batch_size = batch_size
        self._collective = collective
        self._processor = processor
        self._emit = emit
        # For classes, after `measure`: each sample's label, prediction and its probability.
        self.verdicts: Tensor | None = None

    def measure(
        self, model: nn.Module, prefix: str, heartbeat: Heartbeat, *, may_pause: bool = False
    ) -> dict[str, float] | None:
        """Give the metrics, or None if it `may_pause` and the driver asks for that meanwhile."""
        collective = self._collective
        split = self._feed.split
        share = list(evaluation_share(split.group_rows, self._batch_size, collective.rank, collective.size))
        tally = _Tally(self._task, split.rows, self._processor.device)
        model.eval()
        seen = 0
        reported = time.monotonic()
        with torch.no_grad(), self._processor.autocast():
            for planned, batch in zip(share, self._feed.batches(share), strict=True):
                first = int(planned.samples[0])
                # A user's model may draw random numbers and write to its buffers in evaluation mode too.
                if not self._task.is_static:
                    self._processor.seed(draws.stream_seed("evaluation", first))
                with contextlib.nullcontext() if self._task.is_static else unchanged_buffers(model):
                    tally.add(slice(first, first + len(planned.samples)), self._task.measure(model, batch))
                seen += len(planned.samples)
                heartbeat.move()
                if may_pause and heartbeat.pause_wanted:
                    return None
                if collective.rank == 0 and time.monotonic() - reported > 0.5:
                    reported = time.monotonic()
                    self._emit(Evaluating(done=min(seen * collective.size, split.rows)))
        heartbeat.reach_exchange()
        metrics = tally.metrics(collective)
        self.verdicts = tally.verdicts
        return {f"{prefix}_{name}": value for name, value in metrics.items()}


class _Tally:
    """Holds what one worker has measured. Rows that others measure stay zero, so a sum over the workers gathers."""

    def __init__(self, task: Task, rows: int, device: torch.device) -> None:
        self._task = task
        self._rows = rows
        self._totals = torch.zeros(2 * len(task.metrics) + 1, dtype=torch.float64, device=device)
        self._sums, self._counts, self._seen = self._totals.split(len(task.metrics))
        self._outputs: Tensor | None = None
        self._targets: Tensor | None = None
        self.verdicts = torch.zeros(rows, 3, device=device) if "top1" in task.metrics else None

    def add(self, rows: slice, measured: Measurement) -> None:
        self._sums += exact.to_units_(measured.sums)
        self._counts += exact.to_units_(measured.counts)
        self._seen += rows.stop - rows.start
        if self.verdicts is not None and measured.probabilities is not None:
            best = measured.probabilities.max(1)
            self.verdicts[rows] = torch.stack([measured.labels, best.indices, best.values], 1)
        if self._task.whole_metrics:
            if self._outputs is None or self._targets is None:
                self._outputs = measured.outputs.new_zeros((self._rows, *measured.outputs.shape[1:]))
                self._targets = measured.targets.new_zeros((self._rows, *measured.targets.shape[1:]))
            self._outputs[rows] = measured.outputs
            self._targets[rows] = measured.targets

    def metrics(self, collective: Collective) -> dict[str, float]:
        collective.start_sum(self._totals, "evaluation").wait()
        if self.verdicts is not None:
            collective.start_sum(self.verdicts, "verdicts").wait()
        means = dict(zip(self._task.metrics, (self._sums / self._counts).tolist(), strict=True))
        return means | self._whole_metrics(collective) | {"count": int(self._seen)}

    def _whole_metrics(self, collective: Collective) -> dict[str, float]:
        """The last worker computes them, because it alone is sure to have had a batch."""
        functions = self._task.whole_metrics
        if not functions:
            return {}
        is_last = collective.rank == collective.size - 1
        outputs = self._gathered(self._outputs, "outputs", collective, is_last)
        targets = self._gathered(self._targets, "targets", collective, is_last)
        values = self._totals.new_zeros(len(functions))
        if is_last:
            seed_generators(0)
            for index, metric in enumerate(functions.values()):
                values[index] = metric_value(metric, outputs.clone(), targets.clone())
        collective.start_sum(values, "whole metrics").wait()
        return dict(zip(functions, values.tolist(), strict=True))

    def _gathered(self, own: Tensor | None, name: str, collective: Collective, is_last: bool) -> Tensor:
        """Gather the rows of all workers. Class numbers travel as float32, which holds them exactly."""
        size = torch.tensor([own.numel() if own is not None and is_last else 0], device=self._totals.device)
        collective.start_sum(size, f"size of {name}").wait()
        rows = torch.zeros(int(size), device=size.device) if own is None else own.float()
        collective.start_sum(rows.view(-1), name).wait()
        return rows if own is None else rows.to(own.dtype)
