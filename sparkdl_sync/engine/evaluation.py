"""Measures a model on a split, counting every sample once for any number of workers."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.engine.comm import exact
from sparkdl_sync.engine.comm.collective import gathered, sum_together
from sparkdl_sync.engine.feed import Batches
from sparkdl_sync.engine.randomness import seed_generators
from sparkdl_sync.engine.task import Measurement, Metric, Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.runs.messages import Evaluating
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.order import MicroBatch, evaluation_share

_REPORT_SECONDS = 0.5
# A split is in random order, so its first rows are a sample.
SAMPLE_ROWS = 100_000
_VALUES_GATHERED_AT_ONCE = 2**22


class Evaluation(NamedTuple):
    """What was measured on a whole split."""

    metrics: dict[str, float]
    counts: Tensor
    sample: dict[str, Tensor]  # Only the first worker has it. In each, a row is flat and of float32.

    def named(self, split: str) -> dict[str, float]:
        """Give the metrics with the split's name before theirs."""
        return {f"{split}_{name}": value for name, value in self.metrics.items()}

    def score(self, goal: Sequence[Metric]) -> list[float]:
        """Give a list that is greater the better the model is."""
        return [self.metrics[name] if higher_is_better else -self.metrics[name] for name, higher_is_better in goal]


def evaluate(
    task: Task,
    model: nn.Module,
    feed: Batches,
    batch_size: int,
    worker: Worker,
    between_batches: Callable[[], None] = lambda: None,
    rounds: Callable[[Sequence[MicroBatch]], Iterator[MicroBatch]] = iter,
) -> Evaluation:
    """Measure this worker's part of a split, and combine it with the others' parts."""
    collective = worker.collective
    share = list(evaluation_share(feed.split.group_rows, batch_size, collective.rank, collective.size))
    tally = _Tally(task, feed.split.rows, worker)
    done = 0
    reported = time.monotonic()
    model.eval()
    for planned, batch in zip(rounds(share), feed.batches(share), strict=True):
        first = int(planned.samples[0])
        with contextlib.ExitStack() as stack, torch.no_grad(), worker.processor.autocast():
            if not task.is_static:
                # A user's model may draw random numbers and write to its buffers in evaluation mode too.
                worker.processor.seed(draws.stream_seed("evaluation", first))
                stack.enter_context(unchanged_buffers(model))
            tally.add(first, batch.size, task.measure(model, batch))
        done += batch.size
        worker.heartbeat.count_batch()
        between_batches()
        if worker.is_first and time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            worker.send(Evaluating(min(done * collective.size, feed.split.rows)))
    worker.heartbeat.reach_exchange()
    combined = tally.combined()
    combined.metrics.update(task.step.validated_whole(model, functools.partial(_from_every_worker, worker)))
    return combined


def _from_every_worker(worker: Worker, own: Tensor) -> list[Tensor]:
    """Gather tensors of any shape and type, without the empty ones."""
    content = safetensors.torch.save({"own": own.detach().cpu().contiguous()})
    contents = gathered(worker.collective, content, worker.processor.device, "states")
    tensors = (safetensors.torch.load(each)["own"] for each in contents)
    return [tensor.to(own.device) for tensor in tensors if tensor.numel()] or [own]


class _Tally:
    """Holds what one worker has measured, on a run of rows that follow one another."""

    def __init__(self, task: Task, rows: int, worker: Worker) -> None:
        self._metrics = metrics = task.metrics
        self._of_step = task.step.validated  # These go before any other metric of the same name.
        self._means = list(dict.fromkeys(["loss", *self._of_step, *metrics.means]))
        self._rows = rows
        self._collective = worker.collective
        self._device = worker.processor.device
        # It alone is sure to have had a batch, and so to know the shapes of what is kept.
        self._is_last = worker.collective.rank == worker.collective.size - 1
        self._totals = torch.zeros(len(self._means) + 1, 2, dtype=torch.float64, device=self._device)
        self._counts = self._totals.new_zeros(metrics.count_shape)
        self._start = rows  # of its own
        self._kept: dict[str, list[Tensor]] = {name: [] for name in (*metrics.kept, *metrics.sampled)}

    def add(self, start: int, rows: int, measured: Measurement) -> None:
        pairs = [measured.means[name] for name in self._means]
        pairs.append((self._double(rows), 0))
        self._totals += exact.to_units_(torch.stack([self._double(x) for pair in pairs for x in pair]).view(-1, 2))
        if measured.counts is not None:
            self._counts += measured.counts
        self._start = min(self._start, start)
        for name, batches in self._kept.items():
            if name in self._metrics.kept or start < SAMPLE_ROWS or not batches:
                batches.append(measured.kept[name].clone())

    def combined(self) -> Evaluation:
        sum_together([self._totals, self._counts], self._collective, "evaluation")
        sums, divisors = self._totals[:-1].unbind(1)
        means = dict(zip(self._means, (sums / divisors).tolist(), strict=True))
        counts = self._counts.cpu()
        further = {**self._metrics.derive(means, counts), **self._summaries()}
        metrics = means | {name: value for name, value in further.items() if name not in self._of_step}
        metrics["count"] = round(float(self._totals[-1, 0]) / exact.UNITS)
        sample = self._gathered(self._metrics.sampled, min(self._rows, SAMPLE_ROWS), self._collective.rank == 0)
        return Evaluation(metrics, counts, sample)

    def _double(self, number: Tensor | int) -> Tensor:
        """Making a tensor from a value would have the host wait for a GPU, and filling one does not."""
        return number.double() if isinstance(number, Tensor) else self._totals.new_full((), number)

    def _gathered(self, names: Sequence[str], rows: int, receives: bool) -> dict[str, Tensor]:
        """Give the split's first rows, on the CPU, to the one worker that receives them."""
        kept = {}
        for name in names:
            pieces = [piece.cpu() for piece in self._pieces(name, rows) if receives]
            if receives:
                kept[name] = torch.cat(pieces)
        return kept

    def _pieces(self, name: str, rows: int) -> Iterator[Tensor]:
        """Each worker fills in its own rows, so a sum gathers. float32 carries whole numbers up to 2**24."""
        batches = self._kept[name]
        size = torch.tensor([batches[0][0].numel() if self._is_last else 0], device=self._device)
        self._collective.start_sum(size, f"width of {name}").wait()
        width = int(size)
        own = torch.cat(batches).reshape(-1, width) if batches else size.new_zeros(0, width)
        at_once = max(1, _VALUES_GATHERED_AT_ONCE // width)
        for start in range(0, rows, at_once):
            piece = torch.zeros(min(at_once, rows - start), width, device=self._device)
            low = max(start, self._start)
            high = min(start + len(piece), self._start + len(own))
            if low < high:
                piece[low - start : high - start] = own[low - self._start : high - self._start]
            self._collective.start_sum(piece.view(-1), f"kept {name}").wait()
            yield piece

    def _summaries(self) -> dict[str, float]:
        names = self._metrics.summaries
        if not names:
            return {}
        kept = self._gathered(self._metrics.kept, self._rows, self._is_last)
        values = self._totals.new_zeros(len(names))
        if self._is_last:
            for name, flat in kept.items():
                like = self._kept[name][0]
                kept[name] = flat.view(self._rows, *like.shape[1:]).to(like.dtype)
            seed_generators(0)
            summaries = self._metrics.summarise(kept)
            for index, name in enumerate(names):
                values[index] = summaries[name]
        self._collective.start_sum(values, "summaries").wait()
        return dict(zip(names, values.tolist(), strict=True))
