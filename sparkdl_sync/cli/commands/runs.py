"""The command `runs`."""

import time
from argparse import ArgumentParser, Namespace
from typing import Any

from sparkdl_sync.cli import options
from sparkdl_sync.cli.output import aligned, print_result
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs import listing
from sparkdl_sync.storage import locate

_KEYS = ("state", "metrics", "step", "total_steps", "model_step", "attempts", "error", "error_kind", "updated")
_METRICS_SHOWN = 5


def add_options(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("folder", metavar="FOLDER")


def execute(arguments: Namespace) -> None:
    folder = locate(arguments.folder)
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}.{folder.suggestion()}")
    runs: list[dict[str, Any]] = [
        {"path": str(run.folder.root), "started": run.started} | {key: run.status.get(key) for key in _KEYS}
        for run in listing.below(folder).runs
    ]
    measured = dict.fromkeys(name for run in runs for name in run["metrics"] if name.startswith("val_"))
    names = [name for name in measured if name != "val_count"][:_METRICS_SHOWN]
    table = [["run", "started", "state", "model", *names]]
    for run in runs:
        path = run["path"].removeprefix(f"{folder}/")
        state = f"failed ({run['error_kind']})" if run["error_kind"] else run["state"]
        values = [f"{run['metrics'][name]:.4g}" if name in run["metrics"] else "" for name in names]
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"]))
        table.append([path, started, state, "no" if run["model_step"] is None else "yes", *values])
    print_result(arguments, {"runs": runs}, aligned(table) if runs else f"There is no run below {folder}.")
