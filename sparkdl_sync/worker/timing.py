"""Times a few steps of loading, computing and exchange apart, for the planner. Nothing is written."""

from __future__ import annotations

import copy
import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.comm.collective import Alone, Collective, Pending
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.feed import Feed
from sparkdl_sync.engine.heartbeat import Heartbeat
from sparkdl_sync.engine.sharding.choice import footprint_of, memory_of
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.step import Stepper
from sparkdl_sync.engine.task import Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.recipes.recipe import Recipe
from sparkdl_sync.runs.messages import Send
from sparkdl_sync.schedule import order
from sparkdl_sync.schedule.footprint import Footprint
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.tasks.spec import TaskSpec
from sparkdl_sync.worker.entries import in_gang
from sparkdl_sync.worker.host_memory import host_memory
from sparkdl_sync.worker.jobs import TimingJob

_SECONDS = 1.5
_PROBE_FLOATS = 2**21


class _Recording(Alone):
    """Records when a step would send how many bytes."""

    def __init__(self) -> None:
        self.sent: list[tuple[float, int]] = []

    def start_sum(self, tensor: Tensor, name: str) -> Pending:
        self.sent.append((_now(), tensor.nbytes))
        return super().start_sum(tensor, name)


class _LoneWorker:
    """Takes steps without peers, at a learning rate of zero."""

    def __init__(self, config: RunConfig, task: Task, processor: Processor) -> None:
        self.collective = _Recording()
        self.state = TrainState(config, task, processor)
        self._stepper = Stepper(config, task, self.state, Worker(processor, self.collective))
        micro = config.micro_batch
        self._step = Geometry(micro, micro, micro, 1).step(1)

    def step(self, *batches: Batch) -> None:
        """Take a step of one micro-batch, or of none, which leaves what a step costs besides."""
        self.collective.sent.clear()
        self._stepper.take(self._step, range(len(batches)), iter(batches), 0.0)


def message_sizes(recipe: Recipe, config: RunConfig, spec: TaskSpec) -> list[int]:
    """Give the bytes of each of a step's exchanges, from a step with no micro-batch."""
    if large := recipe.footprint(config, spec.files, None):
        return [*reversed(large.trained), large.common_trained]
    processor = Processor(torch.device("cpu"), torch.float32, loader_threads=1)
    task = recipe.task(config, spec, processor.device)
    alone = _LoneWorker(config.model_copy(update={"compile": False}), task, processor)
    alone.step()
    return [size for _, size in alone.collective.sent]


def footprint(recipe: Recipe, config: RunConfig, spec: TaskSpec) -> Footprint:
    """Measure a recipe's model. One that may be large is not made."""
    known = recipe.footprint(config, spec.files, None)
    return known or footprint_of(recipe.task(config, spec, torch.device("cpu")).make_model(), config)


def measure(job: TimingJob, placement: Placement, send: Send) -> dict[str, Any]:
    """Time this worker and its gang's network. A model that would have to be sharded is not timed."""
    with in_gang(job.config, job.recipe, placement, send, Heartbeat()) as worker:
        processor = worker.processor
        task = job.recipe.task(job.config, job.spec, processor.device)
        memory = memory_of(job.config, job.memory or host_memory(placement.rank_info.local_size), worker)
        if job.footprint.state_mb("none", 1, is_gpu=memory.is_gpu) > memory.mb:
            return {"memory": list(memory)}
        exchange = _exchange(worker.collective, processor.device)
        batch, load = _loading(job, task, processor)
        speeds = _computing(job.config, task, processor, batch) | {"load": load, "loads_on_the_side": placement.cuda}
        worker.collective.start_sum(torch.zeros(1, device=processor.device), "all done").wait()
    return {
        "speeds": speeds,
        "memory": list(memory),
        "hosts": len(placement.rank_info.leaders),
        "cuda": placement.cuda,
    } | exchange


def _computing(config: RunConfig, task: Task, processor: Processor, batch: Batch) -> dict[str, Any]:
    """Time a micro-batch, an update and an evaluation. Each message has the part of the pass that comes after it."""
    alone = _LoneWorker(config, task, processor)
    steps = _times(lambda: alone.step(batch))
    ended = _now()
    sent = list(alone.collective.sent)
    update = statistics.median(_times(alone.step, 0.2))
    compute = max(statistics.fmean(steps) - update, 1e-6)
    model = alone.state.model.eval()
    decoded = replace(batch, inputs=task.loader.inputs.stage(batch.inputs))
    with torch.no_grad(), processor.autocast():
        evaluate = statistics.fmean(_times(lambda: task.measure(model, decoded), 0.3, 1))
    return {
        "compute": compute,
        "deviation": statistics.stdev(steps),
        "update": update,
        "evaluate": evaluate,
        "messages": [(min(1.0, max(0.0, ended - update - at) / compute), size) for at, size in sent],
    }


def _loading(job: TimingJob, task: Task, processor: Processor) -> tuple[Batch, float]:
    """Give a batch, and the seconds that one takes: between deliveries, or on CPUs from the computing cores."""
    config = job.config
    split = job.manifest.splits["train"]
    geometry = Geometry.of(config, split.rows)
    epoch = order.EpochOrder(geometry, split.group_rows, config.seed, 0, whole=order.shuffled_whole(split.group_bytes))
    numbers = range(0, geometry.micro_batches, geometry.lanes)[: max(8, 4 * processor.loader_threads)]
    feed = Feed(job.dataset, job.manifest, "train", task.loader, config, processor, training=True)
    # The first pass reads row groups and fills the cache of small images, as a first epoch does.
    batches = feed.batches(map(epoch.micro_batch, numbers))
    first = copy.deepcopy(next(batches))
    deque(batches, maxlen=0)
    clock = time.monotonic if processor.is_cuda or feed.uses_processes else _time_of_each_core
    started = clock()
    count = sum(1 for _ in feed.batches(map(epoch.micro_batch, numbers)))
    return first, (clock() - started) / count


def _time_of_each_core() -> float:
    return time.process_time() / torch.get_num_threads()


def _exchange(collective: Collective, where: torch.device) -> dict[str, float]:
    """Time an empty sum and a large one. Every worker makes the same number of them."""

    def seconds(floats: int, times: int) -> float:
        tensor = collective.zeros(floats, torch.float32, where)
        return statistics.median(_times(lambda: collective.start_sum(tensor, f"probe {floats}").wait(), 0, times))

    empty = seconds(1, 9)
    return {"empty_sum": empty, "bytes_a_second": 4 * _PROBE_FLOATS / max(seconds(_PROBE_FLOATS, 3) - empty, 1e-6)}


def _times(work: Callable[[], object], seconds: float = _SECONDS, least: int = 3) -> list[float]:
    """Time several calls, after one that warms up."""
    work()
    marks = [_now()]
    while len(marks) <= least or marks[-1] - marks[0] < seconds:
        work()
        marks.append(_now())
    return [later - earlier for earlier, later in itertools.pairwise(marks)]


def _now() -> float:
    """Read the clock once the GPU has caught up."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.monotonic()
