"""What both ways of starting a gang on Spark share: as barrier tasks, and as ordinary ones."""

from __future__ import annotations

import contextlib
import re
import uuid

from py4j.protocol import Py4JError
from pyspark import RDD, SparkContext, TaskContext

from sparkdl_sync.cluster.launch import hardware
from sparkdl_sync.cluster.launch.launcher import Launcher, Request
from sparkdl_sync.cluster.launch.supervisor import TaskResources
from sparkdl_sync.cluster.spark.job_errors import explain_gang
from sparkdl_sync.cluster.spark.preflight import worker_memory
from sparkdl_sync.cluster.spark.private import collect_bytes, is_running
from sparkdl_sync.cluster.spark.resources import TASK_GPUS, Settings, computes_on_gpus, is_local, number, wait_seconds
from sparkdl_sync.cluster.spark.security import site_of
from sparkdl_sync.cluster.spark.session import is_own
from sparkdl_sync.console import say
from sparkdl_sync.engine.comm import network
from sparkdl_sync.errors import LaunchError, SparkdlError, UsageError, WorkerLostError
from sparkdl_sync.schedule.ranks import RankInfo


class SparkLauncher(Launcher):
    """Runs a gang's tasks as one job of a context. `settings` are those that hold for the gang."""

    def __init__(self, context: SparkContext, request: Request, settings: Settings) -> None:
        self._context = context
        self._group = ""
        local = is_local(context.master)
        self.driver_address = "127.0.0.1" if local else settings.get("spark.driver.host", "")
        self.bind_address = "127.0.0.1" if local else settings.get("spark.driver.bindAddress", self.driver_address)
        self.interface = settings.get(network.INTERFACE)
        self.ports = network.parse_ports(settings.get(network.PORTS))
        self.site = site_of(settings, context.version)
        self.restarts = is_own(context)
        self.wait_seconds = wait_seconds(settings)
        self.memory = worker_memory(settings, request)
        self._cuda = computes_on_gpus(settings, request.device)
        if not local and not self._cuda and number(settings, TASK_GPUS, 0):
            reason = "device=cpu" if request.device == "cpu" else "this cluster's GPUs are stand-ins"
            say(f"The workers hold GPUs but compute on CPUs, because {reason}.")

    def _collect(self, reports: RDD[bytes]) -> list[bytes]:
        self._group = f"sparkdl-sync-{uuid.uuid4().hex[:8]}"
        try:
            # A job group belongs to the calling thread, which is ours.
            self._context.setJobGroup(self._group, f"sparkdl-sync: a gang of {self.workers}", interruptOnCancel=True)
            return collect_bytes(reports)
        except (Py4JError, ConnectionError) as error:
            raise explain_stage(error) if self.is_alive() else WorkerLostError("Spark has ended.") from None

    def cancel(self) -> None:
        with contextlib.suppress(Py4JError, ConnectionError):
            self._context.cancelJobGroup(self._group)

    def is_alive(self) -> bool:
        return is_running(self._context)

    def close(self) -> None:
        """Give back what was asked for beyond the context's own settings."""


def explain_stage(error: Exception) -> SparkdlError:
    """Give the error for a gang's stage that failed. A task's own error reaches the driver only as text."""
    if match := re.search(rf"^{LaunchError.__module__}\.{LaunchError.__name__}: (.*)", str(error), re.MULTILINE):
        return LaunchError(match[1])
    return explain_gang(error)


def resources_of(context: TaskContext, rank_info: RankInfo, executor: str, *, cuda: bool) -> TaskResources:
    """Describe what Spark has given a task."""
    resource = context.resources().get("gpu")
    gpus = hardware.identify_gpus(resource.addresses) if resource else ()
    if cuda and not gpus:
        raise UsageError(f"Spark gave the task on {rank_info.host} no GPU. Set {TASK_GPUS}=1.")
    # A node may offer more virtual cores than it has, and threads beyond the real ones only contend.
    cores = min(int(context.cpus()), hardware.host_cores() // rank_info.local_size)
    return TaskResources(rank_info, max(1, cores), gpus, cuda, executor=executor)
