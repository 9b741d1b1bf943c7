"""Runs every preflight check on a real gang, and then a sum over its ring."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from sparkdl_sync.cluster.launch.control import Cleared
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.driver.gangs import GangSource, check_request
from sparkdl_sync.report.terminal import show_output
from sparkdl_sync.runs.messages import Message, TrafficKnown, WorkerJoined
from sparkdl_sync.schedule import memory
from sparkdl_sync.storage import Location
from sparkdl_sync.worker.jobs import DoctorJob

_SHOWN_FINDINGS = ("rank", "host", "address", "interface", "cores", "gpus")


def plan_doctor(workers: int | None, backend: str, device: str) -> Request:
    """Give the gang that `doctor` asks for. Without `workers`, it is as large as there is room for."""
    check_request(workers, backend)
    return Request(workers, sys.maxsize, device, lambda cores, cuda: memory.base_mb(cuda=cuda))


def doctor(request: Request, backend: str, paths: Sequence[Location], gangs: GangSource) -> dict[str, Any]:
    """Check a gang, and describe what each worker has. Any problem is raised as UsageError, with its fix."""
    facts: dict[str, Any] = {}

    def on_message(message: Message) -> None:
        show_output(message)
        if isinstance(message, Cleared):
            facts["versions"] = message.findings[0].versions
            facts["workers"] = [{name: getattr(found, name) for name in _SHOWN_FINDINGS} for found in message.findings]
        elif isinstance(message, WorkerJoined):
            facts["backend"] = message.backend
        elif isinstance(message, TrafficKnown):
            facts["traffic"] = vars(message)

    with gangs(request) as launcher:
        devices = run_gang(launcher, DoctorJob(backend), on_message, paths)
    for worker, device in zip(facts["workers"], devices, strict=True):
        worker["device"] = device
    return facts
