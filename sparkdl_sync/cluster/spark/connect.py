"""Gangs through a Spark Connect session, which has only DataFrames and cannot count slots."""

from __future__ import annotations

import functools
import json
import os
import re
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from sparkdl_sync.cluster.launch.gathering import Gathering
from sparkdl_sync.cluster.launch.launcher import Launcher, Request
from sparkdl_sync.cluster.launch.supervisor import GangSpec
from sparkdl_sync.cluster.spark import preflight, yarn
from sparkdl_sync.cluster.spark.barrier import Stage, task_of
from sparkdl_sync.cluster.spark.gang_settings import for_gang, resource_profile
from sparkdl_sync.cluster.spark.launcher import explain_stage
from sparkdl_sync.cluster.spark.ordinary import digests_in, idle_seconds, ordinary_task
from sparkdl_sync.cluster.spark.resources import Executor, computes_on_gpus, is_dynamic, is_local, number, wait_seconds
from sparkdl_sync.cluster.spark.security import site_of
from sparkdl_sync.engine.comm import network
from sparkdl_sync.errors import UsageError

CLIENT_HOST = "spark.sparkdl.clientHost"
_MOST_LOCAL_WORKERS = 4


class ConnectLauncher(Launcher):
    """A `Launcher` for Spark Connect. The driver is the client, so executors must be able to reach its host.

    A client cannot see the server's executors, and Spark holds a gang back until there is room for all of it.
    """

    restarts = False

    def __init__(self, session: Any, request: Request, settings: dict[str, str]) -> None:
        master = settings["spark.master"]
        # The server's Hadoop settings are not ours to see.
        known = {"yarn.resource-types": settings.get("spark.yarn.resourceGpuDeviceName", yarn.GPU)}
        if not is_local(master) and (found := preflight.problems(settings, known, request)):
            raise UsageError("\n".join(found))
        slots = _slots(settings)
        if slots and request.workers and request.workers > slots:
            raise UsageError(
                f"{request.workers} workers must run at once, and the server has {slots} slots. Use fewer."
            )
        default_workers = min(slots or 1, request.most)
        if is_local(master):
            default_workers = min(default_workers, _MOST_LOCAL_WORKERS)
        self.workers = int(request.workers or default_workers)
        self.interface = settings.get(network.INTERFACE)
        self.ports = network.parse_ports(settings.get(network.PORTS))
        self.driver_address = settings.get(CLIENT_HOST) or _address_towards(session.client.host)
        self.bind_address = self.driver_address
        self.site = site_of(settings, session.version)
        if self.site.spark != "clear" and not self.driver_address.startswith("127."):
            # The server's settings say nothing about the connection from this client.
            self.site = replace(self.site, spark="unknown")
        self.wait_seconds = wait_seconds(settings)
        self._session = session
        self.memory = preflight.worker_memory(settings, request)
        self._cuda = computes_on_gpus(settings, request.device)
        self._tag = ""

    def launch(self, spec: GangSpec) -> dict[int, str | None]:
        task = functools.partial(task_of, spec, Stage(self.workers, self._cuda))
        return dict(map(json.loads, self._collect(task, self.workers, barrier=True)))

    def _collect(self, task: Callable[[Iterable[int]], list[bytes]], count: int, **options: Any) -> list[bytes]:
        self._tag = f"sparkdl-sync-{uuid.uuid4().hex[:8]}"
        self._session.addTag(self._tag)  # A tag belongs to the calling thread, which is ours.
        try:
            tasks = self._session.range(0, count, 1, count)
            rows = tasks.mapInArrow(functools.partial(_task, task), "report binary", **options).collect()
        except Exception as error:
            raise explain_stage(error) from None
        return [row["report"] for row in rows]

    def cancel(self) -> None:
        self._session.interruptTag(self._tag)

    def is_alive(self) -> bool:
        return not self._session.is_stopped


class OrdinaryConnectLauncher(Gathering, ConnectLauncher):
    """The same for a server with dynamic allocation, which takes its executors back once they are idle."""

    def __init__(self, session: Any, request: Request, settings: dict[str, str]) -> None:
        super().__init__(session, request, settings)
        profile = resource_profile(_settings_of(session), settings)
        self._options = {"profile": profile} if profile else {}
        self.plan(request, preflight.planned_workers(settings, request), idle_seconds(settings))

    def launch(self, spec: GangSpec) -> dict[int, str | None]:
        return digests_in(
            self._collect(functools.partial(ordinary_task, spec, self._cuda), self.tasks, **self._options)
        )


def launcher_for(session: Any, request: Request) -> ConnectLauncher:
    settings = for_gang(_settings_of(session), request)
    return (OrdinaryConnectLauncher if is_dynamic(settings) else ConnectLauncher)(session, request, settings)


def _settings_of(session: Any) -> dict[str, str]:
    return {"spark.master": ""} | {row[0]: row[1] for row in session.sql("SET").collect()}


def _task(task: Callable[[Iterable[int]], list[bytes]], batches: Iterable[Any]) -> Iterator[Any]:
    (batch,) = batches
    yield batch.from_pydict({"report": task([])})


def _slots(settings: dict[str, str]) -> int | None:
    """Count the tasks that the server can run at once, or give None if its settings do not say."""
    if is_dynamic(settings):
        return None
    if match := re.fullmatch(r"local(?:\[(\d+|\*)(?:,.*)?\])?", settings["spark.master"]):
        return os.cpu_count() if match[1] == "*" else int(match[1] or 1)
    executors = int(number(settings, "spark.executor.instances", 0))
    return executors * Executor.of(settings).tasks or None


def _address_towards(host: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # This only looks the route up; nothing is sent.
        return str(probe.getsockname()[0])
