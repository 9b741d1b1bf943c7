"""The command `submit`, which checks another command or takes a script, and has a driver run it on YARN."""

from __future__ import annotations

import os
import re
import shlex
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace

from sparkdl_sync.cli.commands import submittable
from sparkdl_sync.cli.needs import DEFAULT_WORKERS, Needs
from sparkdl_sync.cli.options import at_least
from sparkdl_sync.cli.parser import parse, to_words
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.cluster.provision import requirements
from sparkdl_sync.cluster.spark.resources import WAIT
from sparkdl_sync.cluster.yarn.sizing import JobSize
from sparkdl_sync.cluster.yarn.spark_submit import Program
from sparkdl_sync.config.sweep import built_in
from sparkdl_sync.console import say
from sparkdl_sync.driver import submission
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.storage import locate

_TASKS_WITHOUT_GANG = 8
_TABLES = ("data", "val_data", "source")  # These may be names in Spark's catalog.


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    modes = ["client", "cluster"]
    add("--deploy-mode", choices=modes, default="client", help="where the driver runs (default: client)")
    add("--queue", metavar="Q", help="the YARN queue")
    add("--profile", metavar="NAME", help="gpu, gpu-node-8, cpu, prepare, or a file of Spark settings")
    add("--workers", type=at_least(1), metavar="N", help="if COMMAND does not say (default: 2, or 8 for prepare)")
    add("--workers-per-executor", type=at_least(1), metavar="N")
    add("--gpus-per-worker", type=at_least(0), metavar="N", help="0 trains on CPUs (default: 1)")
    add("--cores-per-worker", type=at_least(1), metavar="N")
    add("--memory-per-worker", metavar="SIZE", help="such as 8g (default: the profile's, or more if the job needs it)")
    add("--archive", metavar="URI", help="a packed environment (default: this one, packed and cached)")
    add("--py-files", action="append", default=[], metavar="FILES", help="your .py or .zip files, comma-separated")
    add("--requirements", metavar="FILE", help="packages to ship beside the environment, as pip takes them")
    add("--files", action="append", default=[], metavar="FILES", help="files for each container's working folder")
    add("--conf", action="append", default=[], metavar="KEY=VALUE", help="a Spark setting, which overrides all others")
    add("--keytab", metavar="FILE", help="lets a job outlast its Kerberos ticket and tokens; it needs --principal")
    add("--principal", metavar="NAME", help="the Kerberos principal whose keys the keytab has")
    add("--name", help="the application's name")
    add("--wait", type=at_least(1), metavar="SECONDS", help="how long to wait for YARN's containers (default: 600)")
    add("--dry-run", action="store_true", help="print the spark-submit command, and do nothing")
    add("words", nargs=REMAINDER, metavar="COMMAND", help="such as train, or FILE.py")


def execute(options: Namespace) -> int:
    settings = _spark_settings(options)
    with submission.as_the_job(options.profile, settings):
        return _submit(options, settings)


def _submit(options: Namespace, settings: dict[str, str]) -> int:
    is_script = options.words and options.words[0].endswith(".py")
    program, needs = _script(options) if is_script else _restated_command(options)
    program = replace(program, files=[*program.files, *_listed(options.files)], py_files=_listed(options.py_files))
    if options.requirements:
        program = replace(program, packages=requirements.installed(options.requirements))
    size = JobSize(
        workers=(needs.gang and needs.gang.workers) or options.workers or _TASKS_WITHOUT_GANG,
        workers_per_executor=options.workers_per_executor,
        gpus_per_worker=options.gpus_per_worker if needs.can_use_gpus else 0,
        cores_per_worker=options.cores_per_worker,
        memory_per_worker=options.memory_per_worker,
    )
    profile = options.profile or _default_profile(needs, size.gpus_per_worker)
    job = submission.Submission(program, needs.gang, profile, size, settings, options.archive)
    planned = submission.plan(job, check=not options.dry_run)
    if not options.dry_run:
        return submission.submit(planned)

    # Each setting, and the job's file, begins a line.
    print(re.sub(r" (--conf|\S+/jobs/)", r" \\\n  \1", shlex.join(planned.words())))
    if planned.secrets:
        say(f"SECRETS stands for a private copy of spark-defaults.conf, with {', '.join(planned.secrets)} added.")
    if planned.keytab:
        say("Without --dry-run, a copy of the keytab is added to spark.yarn.dist.files.")
    for target in planned.uploads:
        say(f"Without --dry-run, {target} is uploaded first if it is not there.")
    return 0


def _script(options: Namespace) -> tuple[Program, Needs]:
    file, *arguments = options.words
    on_driver = os.path.basename(file) if options.deploy_mode == "cluster" else locate(file).path
    workers = options.workers or DEFAULT_WORKERS
    return Program("script.py", [on_driver, *arguments], [file]), Needs(Request(workers, workers, "auto"))


def _restated_command(options: Namespace) -> tuple[Program, Needs]:
    """Check the submitted command, and restate it so that it means the same on another host."""
    from sparkdl_sync.driver.given_tables import locate_table

    arguments = _parse_submitted(options.words)
    command = arguments.command
    if arguments.master:
        raise UsageError("submit always runs on YARN. Leave --master out.")
    for name in command.PATHS:
        if path := getattr(arguments, name):
            setattr(arguments, name, str(locate_table(path) if name in _TABLES else locate(path)))
    if "workers" in arguments and arguments.workers is None:
        arguments.workers = options.workers
    needs = command.needs(arguments, options.dry_run)
    files = []
    if getattr(arguments, "recipe", None) and options.deploy_mode == "cluster" and _is_local_file(arguments.recipe):
        files.append(arguments.recipe)
        arguments.recipe = f"./{os.path.basename(arguments.recipe)}"
    return Program(f"{options.words[0]}.py", to_words(arguments), files), needs


def _parse_submitted(words: Sequence[str]) -> Namespace:
    names = submittable()
    if not words:
        raise UsageError(f"Say what to submit: {', '.join(names)} with its arguments, or a .py file.")
    if words[0] not in names:
        raise UsageError(
            f"'{words[0]}' cannot be submitted.{did_you_mean(words[0], names)} Give {', '.join(names)} or a .py file. "
            "The other commands run here, on hdfs:// paths too."
        )
    return parse(words)


def _is_local_file(recipe: str) -> bool:
    return recipe not in built_in() and locate(recipe).is_local


def _default_profile(needs: Needs, gpus_per_worker: int | None) -> str:
    if gpus_per_worker:
        return "gpu"
    if needs.gang is None:
        return "prepare"
    return "cpu" if needs.gang.device == "cpu" else "gpu"


def _spark_settings(options: Namespace) -> dict[str, str]:
    command = options.words[0] if options.words else ""
    given = {
        "spark.submit.deployMode": options.deploy_mode,
        "spark.app.name": options.name or f"sparkdl-sync {os.path.basename(command)}",
        "spark.kerberos.keytab": options.keytab and os.path.abspath(options.keytab),
        "spark.kerberos.principal": options.principal,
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
