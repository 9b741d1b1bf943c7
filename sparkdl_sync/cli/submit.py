"""`submit`: checks the command that it is given, and restates it for a driver on the cluster."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from sparkdl_sync.cli.data_commands import check_prepare
from sparkdl_sync.cli.study_commands import cases_of
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.cluster.spark.resources import WAIT
from sparkdl_sync.cluster.yarn.command import Program
from sparkdl_sync.cluster.yarn.shape import Shape
from sparkdl_sync.console import say
from sparkdl_sync.driver import submission
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.storage import locate

COMMANDS = ("prepare", "train", "evaluate", "predict", "sweep", "plan", "doctor")
_PATHS = ("source", "dataset", "data", "run", "image_root", "out")
_DEFAULT_WORKERS = 2
_PREPARE_TASKS = 8


def submit(options: argparse.Namespace, parse: Callable[[Sequence[str]], argparse.Namespace]) -> int:
    if not options.command:
        raise UsageError(f"Say what to submit: {', '.join(COMMANDS)} with its arguments, or a .py file.")
    name = options.command[0]
    in_cluster = options.deploy_mode == "cluster"
    request: Request | None
    if name.endswith(".py"):
        workers = options.workers or _DEFAULT_WORKERS
        script = os.path.basename(name) if in_cluster else locate(name).path
        program = Program("script.py", [script, *options.command[1:]], [name])
        request = Request(workers, workers, "auto")
    elif name in COMMANDS:
        program, request = _restated(
            name, parse(options.command), options.workers, in_cluster=in_cluster, fetch=not options.dry_run
        )
        workers = (request and request.workers) or options.workers or _DEFAULT_WORKERS
    else:
        raise UsageError(
            f"'{name}' cannot be submitted.{did_you_mean(name, COMMANDS)} Give {', '.join(COMMANDS)} or a .py file. "
            "The other commands run here, on hdfs:// paths too."
        )
    program = replace(program, files=[*program.files, *_listed(options.files)], py_files=_listed(options.py_files))
    on_cpus = (request is None or request.device == "cpu") and not options.gpus_per_worker
    sizes = (options.workers_per_executor, options.gpus_per_worker, options.cores_per_worker, options.memory_per_worker)
    shape = Shape(workers, *sizes)
    if request is None:
        shape = replace(
            shape,
            workers=options.workers or _PREPARE_TASKS,
            gpus_per_worker=options.gpus_per_worker if name == "predict" else 0,
        )
    profile = options.profile or (
        "prepare" if request is None and not shape.gpus_per_worker else "cpu" if on_cpus else "gpu"
    )
    job = submission.Submission(program, request, profile, shape, _settings(options, name), options.archive)
    planned = submission.plan(job, check=not options.dry_run)
    if not options.dry_run:
        return submission.submit(planned)
    print(re.sub(r" (--conf|\S+/jobs/)", r" \\\n  \1", shlex.join(planned.words())))
    if planned.secrets:
        say(f"SECRETS stands for a private copy of spark-defaults.conf, with {', '.join(planned.secrets)} added.")
    for target in planned.uploads:
        say(f"Without --dry-run, {target} is uploaded first if it is not there.")
    return 0


def _restated(
    name: str, arguments: argparse.Namespace, workers: int | None, *, in_cluster: bool, fetch: bool
) -> tuple[Program, Request | None]:
    if arguments.master:
        raise UsageError("submit always runs on YARN. Leave --master out.")
    for key in _PATHS:
        if getattr(arguments, key, None):
            setattr(arguments, key, str(locate(getattr(arguments, key))))
    files = []
    request = None
    if name == "prepare":
        check_prepare(arguments)
    elif name == "predict":
        from sparkdl_sync.driver.prediction import check_prediction

        check_prediction(*map(locate, (arguments.run, arguments.source, arguments.out)), overwrite=arguments.overwrite)
    elif name == "sweep":
        arguments.workers = arguments.workers or workers or 1
        request = _sweep_request(arguments, fetch=fetch)
    else:
        arguments.workers = workers if arguments.workers is None else arguments.workers
        request = _request(name, arguments, fetch=fetch)
        arguments.workers = request.workers or max(request.least or 1, min(_DEFAULT_WORKERS, request.most))
        request = replace(request, workers=arguments.workers)
    if name in ("train", "sweep", "plan") and in_cluster and _is_local_file(arguments.recipe):
        files = [arguments.recipe]
        arguments.recipe = f"./{os.path.basename(arguments.recipe)}"
    return Program(f"{name}.py", _words(arguments), files), request


def _request(name: str, arguments: argparse.Namespace, *, fetch: bool) -> Request:
    """Make the checks that the driver will make, so that a mistake costs no wait in a queue."""
    from sparkdl_sync.config.resolve import parse_pairs, resolve
    from sparkdl_sync.driver import doctor, evaluation, planning, training

    if name == "doctor":
        return doctor.plan_doctor(arguments.workers, arguments.backend, arguments.device)
    if name == "plan":
        config = resolve(arguments.recipe, parse_pairs(arguments.settings))
        return planning.prepare_timing(config, arguments.data and locate(arguments.data), arguments.workers)[1]
    run = locate(arguments.run)
    dataset = locate(arguments.data)
    if name == "evaluate":
        return evaluation.plan_evaluation(run, dataset, arguments.split, arguments.workers, arguments.device)[1]
    config = resolve(arguments.recipe, parse_pairs(arguments.settings))
    plan = training.plan_training(config, dataset, run, arguments.workers, arguments.min_workers)
    if fetch:
        training.fetch_weights(plan)  # A driver on the cluster has no internet either.
    return plan.request


def _sweep_request(arguments: argparse.Namespace, *, fetch: bool) -> Request:
    """Executors for all the runs that go side by side, each as large as the most demanding needs."""
    from sparkdl_sync.driver import sweeping, training

    members = sweeping.unfinished(cases_of(arguments), locate(arguments.data), locate(arguments.out), arguments.workers)
    for member in members if fetch else ():
        training.fetch_weights(member.plan)
    total = arguments.workers * max(1, min(arguments.parallel or _DEFAULT_WORKERS, len(members)))
    requests = [member.plan.request for member in members] or [Request(total, total, "cpu")]
    return replace(max(requests, key=lambda request: request.memory_mb(1, False)), workers=total, most=total)


def _is_local_file(recipe: str) -> bool:
    from sparkdl_sync.config.sweep import built_in

    return recipe not in built_in() and locate(recipe).is_local


def _words(arguments: argparse.Namespace) -> list[str]:
    words = []
    for action in arguments.actions:
        value = getattr(arguments, action.dest, action.default)
        if not action.option_strings:
            words += value if isinstance(value, list) else [value]
        elif isinstance(value, list):
            words += [word for item in value for word in (action.option_strings[0], item)]
        elif value != action.default:
            words += action.option_strings[:1] + ([] if value is True else [str(value)])
    return words


def _settings(options: argparse.Namespace, name: str) -> dict[str, str]:
    given = {
        "spark.submit.deployMode": options.deploy_mode,
        "spark.app.name": options.name or f"sparkdl-sync {os.path.basename(name)}",
        "spark.yarn.queue": options.queue,
        WAIT: options.wait,
    }
    settings = {key: str(value) for key, value in given.items() if value is not None}
    for pair in options.conf:
        key, equals, value = pair.partition("=")
        if not equals or not key.startswith("spark."):
            raise UsageError(f"--conf {pair} is not a Spark setting. Write it like spark.driver.memory=4g.")
        settings[key] = value
    return settings


def _listed(values: Sequence[str]) -> list[str]:
    return [item for value in values for item in value.split(",") if item]
