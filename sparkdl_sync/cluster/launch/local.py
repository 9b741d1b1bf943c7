"""A gang of plain processes on this machine, with no Spark."""

from __future__ import annotations

import socket
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

from sparkdl_sync.cluster.launch import hardware
from sparkdl_sync.cluster.launch.launcher import WHOLE_MACHINE, MachineShare
from sparkdl_sync.cluster.launch.supervisor import GangSpec, TaskResources, start_interpreter, supervise
from sparkdl_sync.engine.comm.network import ANY_PORT
from sparkdl_sync.runs.traffic import Site
from sparkdl_sync.schedule.ranks import assign_ranks


def local_resources(workers: int, device: str, share: MachineShare = WHOLE_MACHINE) -> list[TaskResources]:
    """Divide this machine's cores and GPUs among workers, which can import whatever the driver can."""
    workers_on_machine = workers * share.count
    first = workers * share.index
    gpus = hardware.deal_gpus(device, hardware.host_gpus(), workers_on_machine)[first:]
    cores = max(1, hardware.host_cores() // workers_on_machine)
    return [
        TaskResources(rank_info, cores, gpus[rank_info.rank], bool(gpus[rank_info.rank]), tuple(sys.path))
        for rank_info in assign_ranks([socket.gethostname()] * workers)
    ]


class LocalLauncher:
    """A `Launcher` whose tasks are threads of the driver."""

    bind_address = "127.0.0.1"
    driver_address = "127.0.0.1"
    interface: str | None = None
    ports = ANY_PORT
    site = Site()
    restarts = False
    wait_seconds = 0.0
    start_process = staticmethod(start_interpreter)

    def __init__(self, workers: int, device: str = "auto") -> None:
        self.workers = workers
        self._resources = local_resources(workers, device)

    def launch(self, spec: GangSpec) -> dict[int, str | None]:
        pool = ThreadPoolExecutor(self.workers)
        tasks = {pool.submit(self._task, spec, resources): resources for resources in self._resources}
        try:
            return {tasks[task].rank_info.rank: task.result() for task in as_completed(tasks)}
        finally:
            # After one task's error, the others end only once the driver has heard of it.
            pool.shutdown(wait=False)

    def _task(self, spec: GangSpec, resources: TaskResources) -> str | None:
        return supervise(spec, resources, self.start_process)

    def cancel(self) -> None:
        """Do nothing, because every task here ends when its link does."""

    def room(self) -> int:
        return self.workers

    def regroup(self) -> None:
        """Do nothing, because this machine's room does not change."""

    def leave_out(self, executor: str, *, must_have_room: bool) -> bool:
        """Refuse, because there are no executors here."""
        return False

    def is_alive(self) -> bool:
        return True
