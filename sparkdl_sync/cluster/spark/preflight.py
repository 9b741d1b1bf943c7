"""Finds what is wrong with a job's Spark settings, before any executor is asked for."""

from __future__ import annotations

import math
from collections.abc import Iterator

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.cluster.launch import hardware
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.cluster.spark import hadoop_overrides, yarn
from sparkdl_sync.cluster.spark.resources import (
    DISCOVERY,
    EXECUTOR_GPUS,
    MEMORY_MARGIN,
    TASK_GPUS,
    Executor,
    Settings,
    computes_on_gpus,
    is_dynamic,
    is_local,
    number,
    task_cores,
)
from sparkdl_sync.console import count, say
from sparkdl_sync.engine.comm import network
from sparkdl_sync.errors import UsageError
from sparkdl_sync.schedule.footprint import Memory
from sparkdl_sync.schedule.memory import SMALL_STATE_MB
from sparkdl_sync.storage.hadoop_settings import hadoop_settings

_INSTANCES = "spark.executor.instances"
_MOST_EXECUTORS = "spark.dynamicAllocation.maxExecutors"
_USUAL_WORKERS = 2


def check(settings: Settings, request: Request | None) -> None:
    """Raise every problem at once. `request` is None for a job with no gang, which needs just one executor."""
    network.parse_ports(settings.get(network.PORTS))
    is_here = is_local(settings.get("spark.master"))
    if request and not computes_on_gpus(settings, request.device) and not (is_here and hardware.host_gpus()):
        request.require_fit(cuda=False)
    if is_here:
        return
    hadoop = job_hadoop_settings(settings)
    found = problems(settings, hadoop, request)
    if settings["spark.master"] == "yarn" and Executor.of(settings).tasks and yarn.is_checked(settings):
        capacity = yarn.read_capacity(hadoop)
        if capacity is None:
            say("The ResourceManager's REST interface did not answer, so the job's size is not checked against it.")
        else:
            executors = ceil_div(_least_workers(settings, request), Executor.of(settings).tasks) if request else 1
            found += yarn.problems(capacity, settings, executors)
    if found:
        raise UsageError("\n".join(found))


def job_hadoop_settings(settings: Settings) -> dict[str, str]:
    """Give Hadoop's settings, with the job's spark.hadoop.* settings over them."""
    return hadoop_settings() | hadoop_overrides.hadoop_part(settings)


def planned_workers(settings: Settings, request: Request) -> int:
    """Give the size of a gang on YARN, or under dynamic allocation. By default it is every slot that was asked for."""
    if is_dynamic(settings):
        usual = max(_USUAL_WORKERS, request.least or 1, _slots(settings) if _INSTANCES in settings else 0)
        return int(min(request.workers or min(request.most, usual), _most_slots(settings)))
    return request.workers or max(1, min(request.most, _slots(settings)))


def _least_workers(settings: Settings, request: Request) -> int:
    is_open = is_dynamic(settings) and not request.workers
    return request.least or (1 if is_open else planned_workers(settings, request))


def problems(settings: Settings, hadoop: Settings, request: Request | None) -> list[str]:
    """List what is wrong with the settings themselves, without asking the cluster."""
    on_yarn = settings["spark.master"] == "yarn"
    found: list[str] = []
    if on_yarn and Executor.of(settings).gpus:
        found += _yarn_gpus(settings, hadoop)
    if request is not None:
        found += [*_gang(settings, request), *_task_gpus(settings, request.device)]
        if on_yarn:
            found += _sizes(settings, request)
    return found


def _gang(settings: Settings, request: Request) -> Iterator[str]:
    most = _most_slots(settings)
    if is_dynamic(settings) and most < (workers := request.least or request.workers or 1):
        yield (
            f"{workers} workers must run at once, and {_MOST_EXECUTORS} allows {count(int(most), 'slot')}. "
            "Raise it, or use fewer workers."
        )
    if "spark.executor.pyspark.memory" in settings:
        yield (
            "spark.executor.pyspark.memory limits address space, which torch and CUDA do not survive. "
            "Remove it, and put the workers' memory in spark.executor.memoryOverhead."
        )


def _yarn_gpus(settings: Settings, hadoop: Settings) -> Iterator[str]:
    name = settings.get("spark.yarn.resourceGpuDeviceName", yarn.GPU)
    if name not in (known.strip() for known in hadoop.get("yarn.resource-types", "").split(",")):
        yield (
            f"Spark would drop the request for GPUs, because this client's Hadoop settings do not know {name}. "
            f"Set yarn.resource-types={name} in resource-types.xml, in HADOOP_CONF_DIR."
        )
    if not {DISCOVERY, "spark.resources.discoveryPlugin"} & settings.keys():
        yield (
            "Executors cannot find their GPUs. Start with sds.session() or submit; or ship conf/discover-gpus.sh with "
            f"--files and, if the session itself asks for GPUs, set {DISCOVERY}=./discover-gpus.sh."
        )


def _task_gpus(settings: Settings, device: str) -> Iterator[str]:
    each = number(settings, TASK_GPUS, 0)
    held = number(settings, EXECUTOR_GPUS, 0)
    if 0 < each < 1:
        yield f"{TASK_GPUS}={each:g} would put several workers on one GPU. Set it to 1."
    elif each > held:
        yield f"A task asks for more GPUs than an executor has. Set {EXECUTOR_GPUS} to a multiple of {each:g}."
    elif held and not each and device != "cpu":
        yield f"The executors have GPUs, but Spark would give none to the workers. Set {TASK_GPUS}=1."
    elif not each and device == "cuda":
        yield f"device=cuda, but the job asks for no GPU. Use --gpus-per-worker 1 ({TASK_GPUS}, {EXECUTOR_GPUS})."


def _sizes(settings: Settings, request: Request) -> Iterator[str]:
    executor = Executor.of(settings)
    workers = _least_workers(settings, request)
    if executor.cores < number(settings, "spark.task.cpus", 1):
        yield "A task asks for more cores than an executor has. Raise spark.executor.cores to spark.task.cpus."
    if not executor.tasks:
        return
    if _slots(settings) < workers and not is_dynamic(settings):
        yield (
            f"{workers} workers must run at once, and the job's executors have {count(_slots(settings), 'slot')}. "
            f"Set spark.executor.instances={ceil_div(workers, executor.tasks)} (--num-executors)."
        )
    cuda = computes_on_gpus(settings, request.device)
    each = request.wanted_mb(task_cores(settings), cuda=cuda)
    together = min(executor.tasks, planned_workers(settings, request))
    memory = worker_memory(settings, request)
    if memory and request.footprint and not cuda and memory.roomy_mb > 0 and each > memory.mb:
        try:
            request.footprint.level(memory, workers, is_roomy=True)
            return
        except UsageError as error:
            yield str(error)
    if executor.overhead_mb < each * together:
        yield (
            f"A worker needs about {each:,} MB outside the JVM, and an executor has {executor.overhead_mb:,} MB for "
            f"{count(together, 'worker')}, so YARN would kill it. Use --memory-per-worker {ceil_div(each, 1024)}g "
            f"(spark.executor.memoryOverhead={ceil_div(each * together, 1024)}g)."
        )


def worker_memory(settings: Settings, request: Request) -> Memory | None:
    """Give what YARN lets a worker take outside the JVM."""
    executor = Executor.of(settings)
    if settings["spark.master"] != "yarn" or not executor.tasks:
        return None
    own_mb = executor.overhead_mb // min(executor.tasks, planned_workers(settings, request))
    reserved_mb = request.memory_mb(task_cores(settings), False) - SMALL_STATE_MB
    return Memory(own_mb, is_gpu=False, reserved_mb=reserved_mb if request.footprint else None)


def memory_to_ask_for(settings: Settings, request: Request, *, cuda: bool) -> int:
    """Give a worker's memory with a margin. For a model that can be sharded, that is no more than YARN gives."""
    cores = task_cores(settings)
    wanted = request.wanted_mb(cores, cuda=cuda)
    may_do_with_less = not cuda and wanted > request.memory_mb(cores, cuda) and yarn.is_checked(settings)
    capacity = yarn.read_capacity(job_hadoop_settings(settings)) if may_do_with_less else None
    most = math.inf
    if capacity and capacity.nodes:
        executor = Executor.of(settings)
        container = min(max(node.memory_mb for node in capacity.nodes), capacity.container_memory_mb or math.inf)
        most = (container - executor.heap_mb) // max(1, executor.tasks)
    return round(min(wanted * MEMORY_MARGIN, most))


def _slots(settings: Settings) -> int:
    return int(number(settings, _INSTANCES, 2)) * Executor.of(settings).tasks


def _most_slots(settings: Settings) -> float:
    """Count the slots that dynamic allocation may reach. A standalone executor with no size takes a node's cores."""
    has_size = "spark.executor.cores" in settings or settings["spark.master"] == "yarn"
    return number(settings, _MOST_EXECUTORS, math.inf) * max(1, Executor.of(settings).tasks) if has_size else math.inf
