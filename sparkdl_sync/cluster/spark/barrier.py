"""A gang of Spark barrier tasks, one for each worker."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from py4j.protocol import Py4JError
from pyspark import BarrierTaskContext, SparkContext

from sparkdl_sync.cluster.launch.launcher import REST_SECONDS, Request, local_resources
from sparkdl_sync.cluster.launch.supervisor import GangSpec, TaskResources, supervise
from sparkdl_sync.cluster.spark.launcher import SparkLauncher, resources_of
from sparkdl_sync.cluster.spark.private import executors_now, request_executors, slots_now
from sparkdl_sync.cluster.spark.resources import Executor, Settings, is_local, number
from sparkdl_sync.cluster.spark.slots import most_workers, wait_for_slots
from sparkdl_sync.schedule.ranks import assign_ranks

_OPEN_ENDED_REST_SECONDS = 3


@dataclass(frozen=True)
class Stage:
    """What the tasks of a barrier stage need to find their places in the gang."""

    workers: int
    cuda: bool
    local: Sequence[TaskResources] | None = None  # for each task, where the driver has divided its own machine
    executors: Mapping[str, str] = field(default_factory=dict)  # the id of the executor at each address
    left_out: frozenset[str] = frozenset()  # the ids of the executors that get no worker


class BarrierLauncher(SparkLauncher):
    """A `Launcher` whose tasks are those of a barrier stage. Making one waits until Spark has room for a gang."""

    def __init__(self, context: SparkContext, request: Request, settings: Settings) -> None:
        super().__init__(context, request, settings)
        self._request = request
        self._most = most_workers(context, request)
        self._left_out = _LeftOut(context, settings)
        self._idle_slots = 0  # those of the executors that are left out, as the next stage counts them
        local = is_local(context.master)
        self._local = local_resources(self._most, request.device, request.share) if local else None
        # Where no size is set and Spark does not say how many executors will come, take what comes at first.
        open_ended = not (request.workers or local or context.master == "yarn")
        least = request.least or (1 if open_ended else self._most)
        rest_seconds = _OPEN_ENDED_REST_SECONDS if open_ended else REST_SECONDS
        self.workers = wait_for_slots(context, least, self._most, request.on_wait, rest_seconds)

    def room(self) -> int:
        try:
            return min(self._most, slots_now(self._context) - self._idle_slots)
        except (Py4JError, ConnectionError):
            return 0

    def regroup(self) -> None:
        # The cluster replaces a lost executor by itself, so only those that are still there count.
        self._left_out.request(replacements=len(executors_now(self._context, self._left_out.ids)))
        self.workers = wait_for_slots(
            self._context, self.least(self._request), self._most, self._request.on_wait, unusable=self._left_out.slots
        )
        self._idle_slots = self._left_out.slots()

    def leave_out(self, executor: str, *, must_have_room: bool) -> bool:
        try:
            room = slots_now(self._context) - self._left_out.slots(executor)
        except (Py4JError, ConnectionError):
            return False
        if must_have_room and room < self.least(self._request):
            return False
        self._left_out.ids.add(executor)
        return True

    def close(self) -> None:
        self._left_out.request(replacements=0)

    def launch(self, spec: GangSpec) -> dict[int, str | None]:
        executors = {} if self._local else {each.address: each.id for each in executors_now(self._context)}
        stage = Stage(self.workers, self._cuda, self._local, executors, frozenset(self._left_out.ids))
        tasks = self.workers + self._idle_slots
        barrier = self._context.parallelize(range(tasks), tasks).barrier()
        return dict(map(json.loads, self._collect(barrier.mapPartitions(functools.partial(task_of, spec, stage)))))


def task_of(spec: GangSpec, stage: Stage, _: Iterable[int]) -> list[bytes]:
    """Be one barrier task, and give its rank and its digest. A task that has no place in the gang gives nothing."""
    context = BarrierTaskContext.get()
    resources = stage.local[context.partitionId()] if stage.local else _task_resources(context, stage)
    if resources is None:
        return []
    return [json.dumps([resources.rank_info.rank, supervise(spec, resources)]).encode()]


def _task_resources(context: BarrierTaskContext, stage: Stage) -> TaskResources | None:
    # The task infos come with the task. allGather would cost a second.
    addresses = [info.address for info in context.getTaskInfos()]
    executors = [stage.executors.get(address, "") for address in addresses]
    members = [task for task, executor in enumerate(executors) if executor not in stage.left_out][: stage.workers]
    own_task = context.partitionId()
    if own_task not in members:
        return None
    hosts = [addresses[task].rpartition(":")[0] for task in members]
    rank_info = assign_ranks(hosts)[members.index(own_task)]
    return resources_of(context, rank_info, executors[own_task], cuda=stage.cuda)


class _LeftOut:
    """The executors of a context that get no worker, by Spark's `ids` for them. Others are asked for in their place.

    Such an executor is not killed, because its successor could get the same GPU, and a user's session may have cached
    data there. Spark's own exclusion is no use either: it counts an excluded executor's slots, and then holds a barrier
    stage back for ever. So the stage has a task for each of these slots too, and those tasks end at once.
    """

    def __init__(self, context: SparkContext, settings: Settings) -> None:
        self._context = context
        self._settings = dict(settings)
        self._replacements = 0
        self.ids: set[str] = set()

    def slots(self, *more_ids: str) -> int:
        """Count the task slots of those that are still there, and of any more executors."""
        executors = executors_now(self._context, self.ids.union(more_ids))
        sizes = [self._settings | {"spark.executor.cores": str(executor.cores)} for executor in executors]
        return sum(Executor.of(size).tasks for size in sizes)

    def request(self, replacements: int) -> None:
        """Ask for so many more executors than the settings do. Any that have come stay."""
        # A standalone master takes no number of executors: it gives all the cores that the settings allow.
        if replacements != self._replacements and self._settings["spark.master"].startswith(("yarn", "k8s")):
            self._replacements = replacements
            request_executors(self._context, int(number(self._settings, "spark.executor.instances", 2)) + replacements)
