"""Runs every preflight check on a real gang, and then a sum over its ring."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.driver.gangs import GangSource, check_request, show_output
from sparkdl_sync.runs.events import Event
from sparkdl_sync.schedule import memory
from sparkdl_sync.storage import Location


def plan_doctor(workers: int | None, backend: str, device: str) -> Request:
    check_request(workers, backend)
    return Request(workers, sys.maxsize, device, lambda _, cuda: memory.base_mb(cuda=cuda))


def doctor(request: Request, backend: str, paths: Sequence[Location], gangs: GangSource) -> dict[str, Any]:
    """What each worker has. Any problem is raised as UsageError, with its fix."""
    facts: dict[str, Any] = {}

    def on_event(event: Event) -> None:
        show_output(event)
        if event["kind"] == "cleared":
            shown = ("host", "address", "interface", "cores", "gpus")
            facts["versions"] = event["findings"][0]["versions"]
            facts["workers"] = [{"rank": found["from"]} | {k: found[k] for k in shown} for found in event["findings"]]
        elif event["kind"] == "worker":
            facts["backend"] = event["backend"]

    with gangs(request) as launcher:
        devices = run_gang(launcher, "sparkdl_sync.worker.entries:examine", backend, on_event, paths=paths)
    for worker, device in zip(facts["workers"], devices, strict=True):
        worker["device"] = device
    return facts
