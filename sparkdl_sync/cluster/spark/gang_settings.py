"""The executors that a gang asks for. Under dynamic allocation they may differ from the session's own."""

from __future__ import annotations

from pyspark.resource import ExecutorResourceRequests, ResourceProfile, ResourceProfileBuilder, TaskResourceRequests

from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.cluster.spark import yarn
from sparkdl_sync.cluster.spark.preflight import job_hadoop_settings, memory_to_ask_for
from sparkdl_sync.cluster.spark.resources import (
    DISCOVERY,
    DISCOVERY_SCRIPT,
    EXECUTOR_GPUS,
    TASK_GPUS,
    Executor,
    Settings,
    computes_on_gpus,
    is_dynamic,
    is_local,
    number,
    task_cores,
)
from sparkdl_sync.errors import UsageError
from sparkdl_sync.resources import shipped

_LEAST_EXECUTORS = "spark.dynamicAllocation.minExecutors"
# So many decode photographs for a fast GPU.
_CORES_FOR_A_GPU = 8


def for_gang(settings: Settings, request: Request) -> dict[str, str]:
    """Give the session's settings, with the executors' sizes that the gang needs."""
    own = dict(settings)
    if request.gpus is not None and request.gpus != number(settings, TASK_GPUS, 0):
        own |= _with_gpus(settings, request.gpus)
    if is_dynamic(own) and own["spark.master"] == "yarn":
        executor = Executor.of(own)
        cuda = computes_on_gpus(own, request.device)
        need = request.wanted_mb(task_cores(own), cuda=cuda)
        if executor.tasks * max(need, request.usual_mb) > executor.overhead_mb:
            given = executor.tasks * max(memory_to_ask_for(own, request, cuda=cuda), request.usual_mb)
            own["spark.executor.memoryOverhead"] = f"{given}m"
    return own


def _with_gpus(settings: Settings, gpus: int) -> dict[str, str]:
    if is_local(settings.get("spark.master")):
        if gpus > 1:
            raise UsageError(f"gpus_per_worker={gpus} needs a cluster. On one machine a worker gets one GPU.")
        return {}
    if not is_dynamic(settings):
        if not gpus:
            return {}
        raise UsageError(
            f"gpus_per_worker={gpus} needs dynamic allocation, and this session's executors are fixed, with "
            f"{number(settings, TASK_GPUS, 0):g} GPUs for a task. Start the session with sds.session(), or with "
            f"spark.dynamicAllocation.enabled=true, or with {TASK_GPUS}={gpus} and {EXECUTOR_GPUS}={gpus}."
        )
    if gpus and number(settings, _LEAST_EXECUTORS, 0):
        raise UsageError(
            f"Spark would keep the GPUs after this call, because {_LEAST_EXECUTORS} holds for every kind of executor. "
            f"Start the session with {_LEAST_EXECUTORS}=0."
        )
    cores = str(_cores_beside(settings, gpus))
    sizes = {TASK_GPUS: str(gpus), EXECUTOR_GPUS: str(gpus), "spark.executor.cores": cores, "spark.task.cpus": cores}
    return sizes | _discovery(settings)


def _cores_beside(settings: Settings, gpus: int) -> int:
    if not gpus or settings["spark.master"] != "yarn":
        return task_cores(settings) if not gpus else max(Executor.of(settings).cores, task_cores(settings))
    capacity = yarn.read_capacity(job_hadoop_settings(settings))
    offered = capacity and capacity.cores_for(gpus)
    return max(task_cores(settings), min(_CORES_FOR_A_GPU, offered or Executor.of(settings).cores))


def _discovery(settings: Settings) -> dict[str, str]:
    """Find a script that names an executor's GPUs. It runs before any file that a task could bring has arrived."""
    if DISCOVERY in settings:
        return {}
    if DISCOVERY_SCRIPT in settings.get("spark.yarn.dist.files", ""):
        return {DISCOVERY: f"./{DISCOVERY_SCRIPT}"}
    # A Python that is named by an absolute path is installed on the nodes, and this package with it.
    is_shipped = settings["spark.master"] == "yarn" and settings.get("spark.yarn.dist.archives")
    return {} if is_shipped else {DISCOVERY: str(shipped("conf") / DISCOVERY_SCRIPT)}


def resource_profile(session: Settings, gang: Settings) -> ResourceProfile | None:
    """Give the profile that asks for the gang's executors, unless they are like the session's."""
    executor = Executor.of(gang)
    if executor == Executor.of(session):
        return None
    executors = ExecutorResourceRequests().cores(executor.cores)
    executors = executors.memory(f"{executor.heap_mb}m").memoryOverhead(f"{executor.overhead_mb}m")
    tasks = TaskResourceRequests().cpus(task_cores(gang))
    if executor.gpus:
        vendor = gang.get("spark.executor.resource.gpu.vendor", "")
        executors = executors.resource("gpu", executor.gpus, gang.get(DISCOVERY, ""), vendor)
        tasks = tasks.resource("gpu", number(gang, TASK_GPUS, 1))
    return ResourceProfileBuilder().require(executors).require(tasks).build
