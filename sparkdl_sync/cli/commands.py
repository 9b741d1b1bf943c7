"""What each command does and prints. Imports wait until needed, so that mistakes are reported at once."""

from __future__ import annotations

import contextlib
import json
import shlex
import time
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from sparkdl_sync.console import count, one_line, printable, say
from sparkdl_sync.errors import RequirementError, RunStoppedError, UsageError, WorkerError
from sparkdl_sync.storage import locate

_SILENT_SECONDS = 60


def demo(arguments: Namespace) -> None:
    from sparkdl_sync.api.demo import demo

    run = demo(locate(arguments.out), arguments.master)
    metrics = run.metrics
    text = (
        f"\nAccuracy: {metrics['val_top1']:.1%} on {metrics['val_count']} validation images\n"
        f"Results:  {run.path}, with report.html\n"
        f"Next:     sparkdl-sync status {shlex.quote(run.path)}"
    )
    _print(arguments, run.status | {"run": run.path}, text)


def train(arguments: Namespace) -> None:
    from sparkdl_sync.config.resolve import given_settings, parse_pairs, resolve
    from sparkdl_sync.driver.gangs import on_spark
    from sparkdl_sync.driver.given_data import GivenData, resolve_data
    from sparkdl_sync.driver.training import train
    from sparkdl_sync.report.terminal import metrics_line
    from sparkdl_sync.runs.folder import RunFolder

    overrides = parse_pairs(arguments.settings)
    config = resolve(arguments.recipe, overrides)
    given = given_settings(arguments.recipe, overrides)
    folder = locate(arguments.run)
    master = arguments.master
    workers = arguments.workers
    try:
        with contextlib.ExitStack() as stack:
            config, dataset = resolve_data(config, GivenData(arguments.data), RunFolder(folder), stack, master, workers)
            run = train(config, dataset, folder, workers, on_spark(master), arguments.min_workers, given=given)
    except (RunStoppedError, RequirementError, WorkerError, KeyboardInterrupt):
        # A scheduler reads the outcome whatever it was.
        if arguments.json and RunFolder(folder).is_started():
            print(json.dumps(RunFolder(folder).status()), flush=True)
        raise
    _print(arguments, run.status, f"{metrics_line(run.metrics)}\nThe model is in {run.path}/model, beside report.html")


def status(arguments: Namespace) -> None:
    from sparkdl_sync.api.results import load
    from sparkdl_sync.report.terminal import metrics_line
    from sparkdl_sync.runs import lease
    from sparkdl_sync.runs.folder import RunFolder

    facts = load(arguments.run).status
    silent = time.time() - facts["updated"]
    state = facts["state"]
    if state == "running" and lease.holder(RunFolder(locate(arguments.run)).leases) is None:
        state += ", but its driver has gone: repeat its command to resume"
    elif state == "running" and silent > _SILENT_SECONDS:
        state += f", but silent for {silent:,.0f} s: repeat its command to resume"
    slow = [f"rank {w['rank']} on {w['host']} takes {w['ratio']} times as long" for w in facts["slow_workers"]]
    rows = {
        "state": state,
        "step": f"{facts['step']:,} of {facts['total_steps']:,} ({count(facts['epoch'], 'epoch')} done)",
        "metrics": one_line(metrics_line(facts["metrics"])),
        "best": facts["best_step"] and f"the checkpoint of step {facts['best_step']:,}",
        "attempts": f"{facts['attempts']}"
        + (f"; last interrupted so: {facts['interruption']}" if facts["interruption"] else ""),
        "GPU-hours": facts["gpu_hours"] and f"{facts['gpu_hours']:,.3g}",
        "back end": facts["backend"],
        **{f"rank {w['rank']}": f"process {w['pid']} on {w['host']} ({w['device']})" for w in facts["workers"]},
        "slow": "; ".join(slow),
        "error": facts["error"],
    }
    _print(arguments, facts, "\n".join(f"{name:<9} {value}" for name, value in rows.items() if value))


def stop(arguments: Namespace) -> None:
    from sparkdl_sync.driver.stopping import stop
    from sparkdl_sync.runs.folder import RunFolder

    stop(locate(arguments.run))
    if RunFolder(locate(arguments.run)).is_started():
        status(arguments)
    else:
        _print(arguments, {"state": "stopped"}, "It stopped before its first step.")


def evaluate(arguments: Namespace) -> None:
    from sparkdl_sync.driver.evaluation import evaluate
    from sparkdl_sync.driver.gangs import on_spark
    from sparkdl_sync.report.terminal import metrics_line

    run = locate(arguments.run)
    dataset = locate(arguments.data)
    gangs = on_spark(arguments.master)
    metrics = evaluate(run, dataset, arguments.split, arguments.workers, gangs, arguments.device)
    _print(arguments, metrics, metrics_line(metrics))


def predict(arguments: Namespace) -> None:
    from sparkdl_sync.driver.prediction import predict

    paths = locate(arguments.run), locate(arguments.source), locate(arguments.out)
    facts = predict(*paths, arguments.master, overwrite=arguments.overwrite)
    if arguments.json:
        print(json.dumps(facts))


def report(arguments: Namespace) -> None:
    from sparkdl_sync.report import page, trackers
    from sparkdl_sync.runs.folder import RunFolder

    folders = [RunFolder(locate(run)) for run in arguments.runs]
    for folder in folders:
        folder.require_started()
    for package in ("tensorboard", "mlflow"):
        if getattr(arguments, package):
            trackers.require(package)
    if arguments.out:
        given = locate(arguments.out)
        out = given / page.FILE_NAME if given.is_dir() else given
    else:
        out = (folders[0].root if len(folders) == 1 else locate(".")) / page.FILE_NAME
    logs = trackers.log_folders(folders, locate(arguments.tensorboard)) if arguments.tensorboard else []
    page.write(folders, out)
    for folder, place in logs:
        trackers.to_tensorboard(folder, place)
    if arguments.mlflow:
        for folder in folders:
            trackers.to_mlflow(folder, arguments.mlflow)
    _print(arguments, {"report": str(out)}, str(out))


def doctor(arguments: Namespace) -> None:
    from sparkdl_sync.driver.doctor import doctor, plan_doctor
    from sparkdl_sync.driver.gangs import on_spark

    request = plan_doctor(arguments.workers, arguments.backend, arguments.device)
    paths = [locate(arguments.data)] if arguments.data else []
    if paths and not paths[0].exists():
        raise UsageError(f"There is nothing at {paths[0]}.{paths[0].suggestion()}")
    if arguments.run:
        paths.append(locate(arguments.run).nearest_existing())
    facts = doctor(request, arguments.backend, paths, on_spark(arguments.master))
    lines = [
        f"rank {w['rank']}: {w['host']} ({w['address']} on {w['interface']}), {count(w['cores'], 'core')}, "
        + ", ".join([*w["gpus"], f"computes on {w['device']}"])
        for w in facts["workers"]
    ]
    lines.append(", ".join(f"{name} {version}" for name, version in facts["versions"].items() if version))
    lines.append(f"No problems: {count(len(facts['workers']), 'worker')} summed a tensor over {facts['backend']}.")
    _print(arguments, facts, "\n".join(lines))


def pack(arguments: Namespace) -> None:
    from sparkdl_sync.driver.submission import pack

    archive = pack(locate(arguments.out) if arguments.out else None, gpu=not arguments.cpu, exclude=arguments.exclude)
    _print(arguments, {"archive": str(archive)}, str(archive))


def install_horovod(arguments: Namespace) -> None:
    from sparkdl_sync.cluster.provision import horovod_build

    horovod_build.install(say, force=arguments.force, nccl=arguments.nccl)


def _print(arguments: Namespace, facts: Mapping[str, Any], text: str) -> None:
    print(json.dumps(facts) if arguments.json else printable(text), flush=True)
