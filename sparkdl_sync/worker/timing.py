"""Times a few steps of loading, computing and exchange apart, for the planner. Nothing is written."""

from __future__ import annotations

import copy
import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine import device
from sparkdl_sync.engine.comm.collective import Alone, Collective, Pending
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.engine.feed import Feed
from sparkdl_sync.engine.heartbeat import Heartbeat
from sparkdl_sync.engine.state import new_state
from sparkdl_sync.engine.step import Stepper
from sparkdl_sync.engine.task import Batch
from sparkdl_sync.runs.messages import (
    Send,
)
from sparkdl_sync.schedule import order
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.tasks.images.classification import ImageClassification
from sparkdl_sync.tasks.subject import Subject
from sparkdl_sync.worker.entries import joined, tune_horovod
from sparkdl_sync.worker.jobs import TimingJob

_SECONDS = 1.5
_PROBE_FLOATS = 2**21


class _Noting(Alone):
    """Notes when a step would send what. A GPU's clock is not the host's, so it waits for the GPU."""

    def __init__(self) -> None:
        self.sent: list[tuple[float, int]] = []

    def start_sum(self, tensor: Tensor, name: str) -> Pending:
        self.sent.append((_now(), tensor.nbytes))
        return super().start_sum(tensor, name)


class _Bench:
    """One worker alone."""

    def __init__(self, config: RunConfig, task: ImageClassification, processor: device.Processor) -> None:
        self.noting = _Noting()
        self.state = new_state(config, task, processor)
        micro = config.micro_batch
        self._stepper = Stepper(config, task, self.state, self.noting, processor, Heartbeat())
        self._step = Geometry(micro, micro, micro, 1).step(1)

    def step(self, *batches: Batch) -> None:
        """Of one micro-batch, or of none, which leaves what a step costs besides."""
        self.noting.sent.clear()
        self._stepper.take(self._step, range(len(batches)), iter(batches), 0.0)


def message_sizes(config: RunConfig, classes: int) -> list[int]:
    """The bytes of each of a step's exchanges, from a step with no micro-batch."""
    processor = device.Processor(torch.device("cpu"), torch.float32, 1)
    task = ImageClassification(config, Subject(list(map(str, range(classes)))), processor.device)
    bench = _Bench(config.model_copy(update={"compile": False}), task, processor)
    bench.step()
    return [size for _, size in bench.noting.sent]


def measure(job: TimingJob, placement: Placement, emit: Send) -> dict[str, Any]:
    config = job.config
    processor = device.claim(job.config, placement)
    tune_horovod()
    with joined(placement, config.backend, emit, shared_memory=config.exchange.shared_memory) as collective:
        task = ImageClassification(config, Subject.of(job.manifest), processor.device)
        exchange = _exchange(collective, processor.device)
        batch, load = _loading(job, task, processor)
        bench = _Bench(config, task, processor)
        steps = _times(lambda: bench.step(batch))
        ended = _now()
        sent = list(bench.noting.sent)
        update = statistics.median(_times(bench.step, 0.2))
        compute = max(statistics.fmean(steps) - update, 1e-6)
        bench.state.model.eval()
        batch = task.stage(batch)
        with torch.no_grad(), processor.autocast():
            evaluate = statistics.fmean(_times(lambda: task.measure(bench.state.model, batch), 0.3, 1))
        collective.start_sum(torch.zeros(1, device=processor.device), "all done").wait()
    speeds: dict[str, Any] = {"compute": compute, "load": load, "evaluate": evaluate, "update": update}
    speeds |= {"deviation": statistics.stdev(steps), "loads_on_the_side": placement.cuda}
    messages = [(min(1.0, max(0.0, ended - update - at) / compute), size) for at, size in sent]
    return {
        "speeds": speeds | {"messages": messages},
        "hosts": len(placement.rank_info.leaders),
        "cuda": placement.cuda,
    } | exchange


def _loading(job: TimingJob, task: ImageClassification, processor: device.Processor) -> tuple[Batch, float]:
    """On a GPU, how often the loader delivers. On CPUs, the time that they take from the computing cores."""
    config = job.config
    split = job.manifest.splits["train"]
    geometry = Geometry.of(config, split.rows)
    plan = order.EpochOrder(geometry, split.group_rows, config.seed, 0, whole=order.shuffled_whole(split.group_bytes))
    numbers = geometry.share(range(geometry.micro_batches), 0, geometry.lanes)[: max(8, 4 * processor.loader_threads)]
    feed = Feed(job.dataset, job.manifest, "train", task, processor, config.loader, training=True)
    # The first pass reads row groups and fills the cache of small images, as a first epoch does.
    batches = feed.batches(map(plan.micro_batch, numbers))
    first = copy.deepcopy(next(batches))
    deque(batches, maxlen=0)
    clock = (
        time.monotonic
        if processor.is_cuda or feed.uses_processes
        else lambda: time.process_time() / torch.get_num_threads()
    )
    started = clock()
    count = sum(1 for _ in feed.batches(map(plan.micro_batch, numbers)))
    return first, (clock() - started) / count


def _exchange(collective: Collective, where: torch.device) -> dict[str, float]:
    """Every worker makes the same number of sums."""

    def seconds(floats: int, times: int) -> float:
        tensor = collective.zeros(floats, torch.float32, where)
        return statistics.median(_times(lambda: collective.start_sum(tensor, f"probe {floats}").wait(), 0, times))

    empty = seconds(1, 9)
    return {"empty_sum": empty, "bytes_a_second": 4 * _PROBE_FLOATS / max(seconds(_PROBE_FLOATS, 3) - empty, 1e-6)}


def _times(work: Callable[[], object], seconds: float = _SECONDS, least: int = 3) -> list[float]:
    """After one call that warms up."""
    work()
    marks = [_now()]
    while len(marks) <= least or marks[-1] - marks[0] < seconds:
        work()
        marks.append(_now())
    return [later - earlier for earlier, later in itertools.pairwise(marks)]


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.monotonic()
