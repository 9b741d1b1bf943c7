"""What a job asks for, and what must be provided by whatever starts its gang."""

from __future__ import annotations

import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from sparkdl_sync.cluster.launch import hardware
from sparkdl_sync.cluster.launch.roll_call import RollCall
from sparkdl_sync.cluster.launch.supervisor import GangSpec, TaskResources
from sparkdl_sync.runs.traffic import Site
from sparkdl_sync.schedule.footprint import Footprint, Memory
from sparkdl_sync.schedule.ranks import assign_ranks

# How long a gang that has its least number waits for the rest, and how often a wait is mentioned.
REST_SECONDS = 30
SAY_SECONDS = 15


@dataclass(frozen=True)
class MachineShare:
    """One of `count` equal parts of a machine's cores and GPUs, for gangs that run on it side by side."""

    index: int
    count: int


WHOLE_MACHINE = MachineShare(index=0, count=1)


@dataclass(frozen=True)
class Request:
    """The gang that a job wants: `workers`, or if None as many as there is room for, up to `most`."""

    workers: int | None
    most: int
    device: str
    # A worker's host memory, given its cores and whether it uses a GPU. The `footprint` comes on top.
    memory_mb: Callable[[int, bool], int] = lambda cores, cuda: 0
    # With None, the first gang must be whole, and a later one may be a single worker.
    least: int | None = None
    # Called while waiting for room. It may raise, to give up.
    on_wait: Callable[[], None] = lambda: None
    # This counts only where the whole gang is on the driver's machine.
    share: MachineShare = WHOLE_MACHINE
    # On one machine with no GPU, take a worker for every core, and not just a few.
    fill: bool = False
    # For each worker. With None, it has what the session's settings give a task.
    gpus: int | None = None
    # Where its need is not known, the memory that a worker is given if executors can be sized for it.
    usual_mb: int = 0
    # Of a model that may be large.
    footprint: Footprint | None = None

    def wanted_mb(self, cores: int, *, cuda: bool) -> int:
        """Give the host memory to ask for. A worker on CPUs may do with less, by sharding more."""
        of_model = self.footprint.host_mb(self.least or self.workers or 1, cuda=cuda) if self.footprint else 0
        return self.memory_mb(cores, cuda) + of_model

    def require_fit(self, *, cuda: bool) -> None:
        """Refuse a model that cannot be sharded as asked, or does not fit in the memory that the user has stated."""
        if self.footprint and self.footprint.levels and (stated := self.footprint.config.device_memory_mb):
            self.footprint.level(Memory(stated, cuda), self.least or self.workers or self.most)


class StandingBackError(Exception):
    """A gang that could not fill has let its tasks go, and is to be launched again."""


class Launcher(Protocol):
    """Starts gangs of `workers` tasks, each of which calls `supervise`. The defaults are for a gang of fixed size."""

    workers: int
    bind_address: str
    driver_address: str
    interface: str | None
    ports: range
    site: Site
    restarts: bool  # whether asking for another launcher helps once this one is dead
    wait_seconds: float  # how long its tasks may wait for slots that other jobs hold
    memory: Memory | None = None  # each worker's on its host, where the cluster enforces a limit
    fewest: int = 1  # A smaller gang would not hold the model.

    def launch(self, spec: GangSpec) -> Mapping[int, str | None]:
        """Run `supervise` in every task, block until all have ended, and give what it returned, by rank."""

    def gather(self, roll_call: RollCall, check: Callable[[], None]) -> None:
        """Seat tasks that start one by one, and set `workers`. `check` raises if the launch has failed."""
        return

    def stand_back(self) -> None:
        """After `gather` has raised StandingBackError, wait until others have had their chance of the slots."""
        return

    def cancel(self) -> None:
        """Give up on tasks that have not ended by themselves."""

    def room(self) -> int:
        """Count the workers that could run now, up to the number that is wanted."""
        return self.workers

    def least(self, request: Request) -> int:
        """Count the workers with which a later gang may start."""
        return max(request.least or 1, self.fewest)

    def regroup(self) -> None:
        """Wait for room for the least number of workers, and set `workers` to what there is room for."""
        return

    def leave_out(self, executor: str, *, must_have_room: bool) -> bool:
        """Put no worker in an executor after the next `regroup`, and tell whether that could be arranged.

        With `must_have_room`, refuse unless the other executors have room for the least number of workers now.
        """
        return False

    def is_alive(self) -> bool:
        """Tell whether it can launch at all."""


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
