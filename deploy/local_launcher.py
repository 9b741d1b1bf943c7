"""A gang of plain processes on this machine, with no Spark, for tests and benchmarks."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor, as_completed

from sparkdl_sync.cluster.launch.launcher import Launcher, local_resources
from sparkdl_sync.cluster.launch.supervisor import GangSpec, TaskResources, start_interpreter, supervise
from sparkdl_sync.engine.comm.network import ANY_PORT
from sparkdl_sync.runs.traffic import Site


class LocalLauncher(Launcher):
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

    def is_alive(self) -> bool:
        return True
