"""`plan`: measures or takes the speeds of a worker and a network, and forecasts a run on many workers."""

from __future__ import annotations

import contextlib
import tempfile
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import count, say
from sparkdl_sync.dataset.opening import open_dataset
from sparkdl_sync.driver.gangs import GangSource
from sparkdl_sync.driver.given_tables import lazy_executors, require_table
from sparkdl_sync.driver.table_copies import GivenData, copy_table, is_read_as_table
from sparkdl_sync.driver.training_plan import completed_config, memory_need
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.recipes.task_spec import task_spec
from sparkdl_sync.report.terminal import show_output
from sparkdl_sync.runs.messages import Message, WorkerJoined
from sparkdl_sync.schedule.footprint import USUAL_GPU_MB, Memory, gigabytes
from sparkdl_sync.schedule.forecast import PAYLOAD, Forecast, Model, Network, Speeds
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.tasks.spec import TaskSpec
from sparkdl_sync.worker.jobs import TimingJob

# What is assumed where it is neither given nor measured: 10 Gbit Ethernet through one switch, PCIe 3 within a
# host, and a backward pass with twice the arithmetic of a forward one.
_BITS = 10e9
_LATENCY = 50e-6
_HOST_BYTES = 10e9
_BACKWARD = 2 / 3
_WORKERS_A_HOST = 8
# Horovod starts sums once a cycle, which takes so many seconds.
_GPU_CYCLE = 0.001
_CPU_CYCLE = 0.005


@dataclass(frozen=True)
class Given:
    """What the user states. The speeds are one worker's, in images a second."""

    compute: float | None = None
    load: float | None = None
    bits_a_second: float | None = None
    latency: float | None = None
    workers_a_host: int | None = None
    samples: int | None = None


def prepare_timing(config: RunConfig, dataset: Location | None, workers: int | None) -> tuple[TimingJob, Request]:
    """Give the job that measures a recipe's speeds, and the gang to ask for. This needs no Spark."""
    from sparkdl_sync.worker.timing import footprint

    if dataset is None:
        raise UsageError("Give --data to measure on; or state --images-per-second, and --samples in place of --data.")
    dataset, manifest = open_dataset(dataset, config.data)
    recipe = recipe_of(config)
    config = completed_config(recipe, config, manifest)
    spec = task_spec(recipe, config, dataset, manifest)
    job = TimingJob(config, dataset, manifest, spec, recipe, footprint(recipe, config, spec))
    memory_mb = memory_need(recipe, config, manifest, config.lane_count)
    return job, Request(workers, 2, config.device, memory_mb, footprint=recipe.footprint(config, spec.files, None))


def request_for_timing(config: RunConfig, data: Location | None, workers: int | None) -> Request:
    """Check a timing without Spark, and give the gang to ask for."""
    if data is None or not is_read_as_table(config, data):
        return prepare_timing(config, data, workers)[1]
    require_table(data)
    recipe = recipe_of(config)
    return Request(workers, 2, config.device, memory_need(recipe, config), footprint=recipe.footprint(config, {}, None))


@contextlib.contextmanager
def dataset_to_time(
    config: RunConfig, data: Location | None, master: str | None, workers: int | None
) -> Iterator[Location | None]:
    """Give the dataset to measure on. A table is written for the length of the block, where executors can read it."""
    if data is None or not is_read_as_table(config, data):
        yield data
        return
    with contextlib.ExitStack() as stack:
        parent = locate(tempfile.gettempdir()) if data.is_local else data.parent
        parent.require_writable()
        folder = parent / f".sparkdl-sync-plan-{uuid.uuid4().hex[:8]}"
        stack.callback(folder.remove)
        folder.make_private_folder()
        yield copy_table(config, GivenData(data), folder, lazy_executors(stack, master, workers or 2))


def model_of(
    config: RunConfig, dataset: Location | None, given: Given, workers: int | None, gangs: GangSource
) -> Model:
    """Build the model of a run's time, measuring on a small gang what the user has not stated."""
    recipe = recipe_of(config)
    if not recipe.can_be_planned:
        raise UsageError("plan is for recipes that train a whole built-in or timm model. Try finetune.mode=full.")
    if dataset is None and given.compute and given.samples:
        return _stated(config, given, recipe.spec_without_data(), given.samples, 0)
    job, request = prepare_timing(config, dataset, workers)
    config = job.config
    splits = job.manifest.splits
    train_rows = given.samples or splits["train"].rows
    val_rows = splits["val"].rows
    if given.compute:
        return _stated(config, given, job.spec, train_rows, val_rows)
    with gangs(request) as launcher:
        say(f"Timing a few steps on {count(launcher.workers, 'worker')}.")
        started = time.monotonic()
        joined = []

        def on_message(message: Message) -> None:
            show_output(message)
            if isinstance(message, WorkerJoined):
                joined.append(time.monotonic() - started)

        results = run_gang(launcher, replace(job, memory=launcher.memory), on_message, [job.dataset])
    memory = Memory(*results[0]["memory"])
    if "speeds" not in results[0]:
        raise UsageError(
            f"The model is too large to time on one worker of {gigabytes(memory.mb)}. {job.footprint.remedy(memory)} "
            "For a forecast, state what a worker trains with --images-per-second."
        )
    slowest = max(results, key=lambda result: result["speeds"]["compute"])
    load = {"load": config.micro_batch / given.load} if given.load else {}
    speeds = Speeds(**slowest["speeds"] | load, start=max(joined))
    return Model(config, train_rows, val_rows, speeds, _network(given, slowest, len(results)), job.footprint, memory)


def _stated(config: RunConfig, given: Given, spec: TaskSpec, train_rows: int, val_rows: int) -> Model:
    """Work out a worker's speeds from the user's figures. The exchanges are spread over the backward pass."""
    from sparkdl_sync.worker.timing import footprint, message_sizes

    assert given.compute
    sizes = message_sizes(recipe_of(config), config, spec)
    compute = config.micro_batch / given.compute
    messages = [(_BACKWARD * (1 - number / len(sizes)), size) for number, size in enumerate(sizes, 1)]
    load = config.micro_batch / given.load if given.load else 0
    speeds = Speeds(compute, load, compute * (1 - _BACKWARD), messages)
    memory = Memory(config.device_memory_mb or USUAL_GPU_MB, is_gpu=config.device != "cpu")
    network = _network(given, None, _WORKERS_A_HOST)
    return Model(config, train_rows, val_rows, speeds, network, footprint(recipe_of(config), config, spec), memory)


def _network(given: Given, measured: dict[str, Any] | None, workers: int) -> Network:
    """Describe the network from what is stated, else from what is measured, else from what is assumed.

    A gang on several hosts has measured the network, and one on a single host the sums within it.
    """
    hosts = measured["hosts"] if measured else 1
    bits = _BITS
    within = _HOST_BYTES
    turnaround = _CPU_CYCLE if measured and not measured["cuda"] else _GPU_CYCLE
    if measured and hosts > 1:
        bits = 8 * measured["bytes_a_second"] * 2 * (hosts - 1) / hosts / PAYLOAD
        turnaround = measured["empty_sum"]
    elif measured and workers > 1:
        within = measured["bytes_a_second"] * 2 * (workers - 1) / workers
    latency = _LATENCY if given.latency is None else given.latency
    return Network(
        given.bits_a_second or bits, latency, given.workers_a_host or ceil_div(workers, hosts), within, turnaround
    )


def facts(model: Model, price: float | None, deadline: float | None, budget: float | None) -> dict[str, Any]:
    """Give the forecasts and the recommended size. `budget` is money where there is a price, and else GPU-hours."""

    def row(forecast: Forecast) -> dict[str, Any]:
        hours = forecast.worker_hours
        return asdict(forecast) | {"gpu_hours": hours, "cost": price and price * hours}

    chosen = model.recommend(deadline, budget and budget / (price or 1))
    speeds = model.speeds
    return {
        "batch_size": model.config.batch_size,
        "images_per_second": model.config.micro_batch / speeds.compute,
        "loaded_per_second": model.config.micro_batch / speeds.load if speeds.load else None,
        "bytes_per_step": sum(size for _, size in speeds.messages),
        "network_gbit": model.network.bits_a_second / 1e9,
        "workers_per_host": model.network.workers_a_host,
        "device_memory_mb": model.memory.mb,
        "forecasts": list(map(row, model.table())),
        "recommended": chosen and row(chosen),
    }
