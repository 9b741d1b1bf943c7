"""A gang of ordinary Spark tasks, for a session with dynamic allocation."""

from __future__ import annotations

import functools
import json
import os
import re
import socket
from collections.abc import Iterable

from pyspark import SparkContext, TaskContext

from sparkdl_sync.cluster.launch.gathering import Gathering
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.cluster.launch.roll_call import Arrival, await_place
from sparkdl_sync.cluster.launch.supervisor import GangSpec, supervise
from sparkdl_sync.cluster.spark import slots
from sparkdl_sync.cluster.spark.gang_settings import resource_profile
from sparkdl_sync.cluster.spark.launcher import SparkLauncher, resources_of
from sparkdl_sync.cluster.spark.preflight import planned_workers
from sparkdl_sync.cluster.spark.private import release_executors
from sparkdl_sync.cluster.spark.resources import Settings
from sparkdl_sync.cluster.spark.session import settings_of
from sparkdl_sync.errors import LaunchError, UsageError

_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
# For the cluster to hand freed containers to another application.
_HANDOVER_SECONDS = 5


class OrdinaryLauncher(Gathering, SparkLauncher):
    """Its tasks make Spark ask for executors, and meet at the driver's roll call."""

    def __init__(self, context: SparkContext, request: Request, settings: Settings) -> None:
        super().__init__(context, request, settings)
        self._settings = settings
        self._profile = resource_profile(settings_of(context), settings)
        waiting = _HANDOVER_SECONDS if self._profile else idle_seconds(settings)
        self.plan(request, planned_workers(settings, request), waiting)

    def asked_for(self) -> str:
        return slots.asked_for(self._settings)

    def launch(self, spec: GangSpec) -> dict[int, str | None]:
        tasks = self._context.parallelize(range(self.tasks), self.tasks)
        reports = tasks.mapPartitions(functools.partial(ordinary_task, spec, self._cuda))
        return digests_in(self._collect(reports.withResources(self._profile) if self._profile else reports))

    def stand_back(self) -> None:
        self.close()
        super().stand_back()

    def close(self) -> None:
        """Executors of the gang's own kind hold nothing of the session's, so they need not wait until they are idle."""
        if self._profile:
            release_executors(self._context, self._profile.id)


def idle_seconds(settings: Settings) -> float:
    """Give the time after which another application can have an executor that has no task."""
    timeout = re.match(
        r"\s*(\d+)\s*([a-z]*)", settings.get("spark.dynamicAllocation.executorIdleTimeout", "60s").lower()
    )
    return _HANDOVER_SECONDS + (int(timeout[1]) * _SECONDS.get(timeout[2], 1) if timeout else 0)


def ordinary_task(spec: GangSpec, cuda: bool, _: Iterable[int]) -> list[bytes]:
    """Be one task. It reports an error in place of raising it, because Spark would only run the task again."""
    context = TaskContext.get()
    assert context is not None
    # Spark does not tell a task its executor's id.
    arrival = Arrival(task=context.partitionId(), host=socket.gethostname(), executor=os.getenv("CONTAINER_ID", ""))
    rank_info = None
    report: dict[str, object] = {}
    try:
        if rank_info := await_place(spec.hub, arrival):
            report["digest"] = supervise(spec, resources_of(context, rank_info, arrival.executor, cuda=cuda))
    except UsageError as error:
        report = {"error": str(error), "may_pass": isinstance(error, LaunchError)}
    return [json.dumps(report | {"rank": rank_info and rank_info.rank}).encode()]


def digests_in(encoded: Iterable[bytes]) -> dict[int, str | None]:
    """Give the tasks' digests by rank, or raise their error. One that came too late for the gang does not count."""
    reports = list(map(json.loads, encoded))
    members = [report for report in reports if report["rank"] is not None]
    for report in members or reports:
        if "error" in report:
            raise (LaunchError if report["may_pass"] else UsageError)(report["error"])
    return {report["rank"]: report["digest"] for report in members}
