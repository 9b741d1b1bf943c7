"""The command `status`."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from sparkdl_sync.cli import options
from sparkdl_sync.cli.output import labelled, print_result
from sparkdl_sync.console import count, one_line
from sparkdl_sync.report.terminal import metrics_line
from sparkdl_sync.runs import lease, traffic
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location, locate

_SILENT_SECONDS = 60


def add_options(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("run", metavar="RUN")


def execute(arguments: Namespace) -> None:
    folder = RunFolder(locate(arguments.run))
    folder.require_started()
    status = folder.status()
    rows = {
        "state": _state(status, folder.leases),
        "step": status["total_steps"]
        and f"{status['step']:,} of {status['total_steps']:,} ({count(status['epoch'], 'epoch')} done)",
        "metrics": one_line(metrics_line(status["metrics"])),
    }
    if status["latest_metrics"] and status["model_step"] is not None and status["state"] != "succeeded":
        rows["metrics"] += f" (of the model of step {status['model_step']:,})"
        rows["latest"] = one_line(metrics_line(status["latest_metrics"]))
    rows["positive"] = status["positive"] and one_line(status["positive"])
    if status["best_step"]:
        rows["best"] = f"the checkpoint of step {status['best_step']:,}"
    rows["attempts"] = str(status["attempts"])
    if status["interruption"]:
        rows["attempts"] += f"; last interrupted so: {status['interruption']}"
    if status["gpu_hours"]:
        rows["GPU-hours"] = f"{status['gpu_hours']:,.3g}"
    rows["back end"] = status["backend"]
    rows["traffic"] = traffic.described(status["traffic"])
    for worker in status["workers"]:
        rows[f"rank {worker['rank']}"] = f"process {worker['pid']} on {worker['host']} ({worker['device']})"
    rows["slow"] = "; ".join(
        f"rank {worker['rank']} on {worker['host']} takes {worker['ratio']} times as long"
        for worker in status["slow_workers"]
    )
    rows["warning"] = " ".join(status["warnings"].values())
    rows["error"] = status["error"]
    print_result(arguments, status, "\n".join(labelled(rows)))


def _state(status: Mapping[str, Any], leases: Location) -> str:
    """Give the stored state, with a warning if the run only seems to be running."""
    if status["state"] != "running":
        return str(status["state"])
    if lease.holder(leases) is None:
        return "running, but its driver has gone: repeat its command to resume"
    silence = time.time() - status["updated"]
    if silence > _SILENT_SECONDS:
        return f"running, but silent for {silence:,.0f} s: repeat its command to resume"
    return "running"
