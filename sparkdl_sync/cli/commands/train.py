"""The command `train`."""

import contextlib
import json
from argparse import ArgumentParser, Namespace

from sparkdl_sync.cli import options
from sparkdl_sync.cli.needs import Needs, one_gang
from sparkdl_sync.cli.output import print_result
from sparkdl_sync.config.resolve import given_settings, parse_pairs, resolve, unchecked
from sparkdl_sync.driver import earlier_runs
from sparkdl_sync.errors import RequirementError, RunStoppedError, WorkerError
from sparkdl_sync.report.terminal import metrics_line
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate

PATHS = ("data", "val_data", "run")


def add_options(parser: ArgumentParser) -> None:
    options.add_master(parser)
    options.add_json(parser)
    add = parser.add_argument
    add(
        "recipe",
        metavar="RECIPE",
        help="tabular, finetune, finetune-text, fast-images, imagenet-1h, another built-in recipe, or a YAML file",
    )
    add("settings", nargs="*", default=[], metavar="key=value", help="changes to the recipe, such as epochs=5")
    add(
        "--data",
        required=True,
        metavar="DATASET",
        help="a dataset from prepare, or a table; for finetune, images too",
    )
    add("--val-data", metavar="TABLE", help="the rows to validate on (default: a tenth of a table is held out)")
    add("--run", required=True, metavar="RUN", help="the folder for the status, checkpoints and model")
    options.add_workers(parser)
    add("--min-workers", type=int, metavar="N", help="the fewest to train on (default: all at first, 1 after a loss)")


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.driver.gangs import on_spark
    from sparkdl_sync.driver.given_data import resolve_data
    from sparkdl_sync.driver.table_copies import GivenData
    from sparkdl_sync.driver.training import train

    folder = RunFolder(locate(arguments.run))
    overrides = parse_pairs(arguments.settings)
    overrides |= earlier_runs.resolved(unchecked(arguments.recipe, overrides), folder)
    config = resolve(arguments.recipe, overrides)
    given = given_settings(arguments.recipe, overrides)
    master = arguments.master
    workers = arguments.workers
    try:
        with contextlib.ExitStack() as stack:
            data = GivenData(arguments.data, arguments.val_data)
            config, dataset = resolve_data(config, data, folder, stack, master, workers)
            train(config, dataset, folder.root, workers, on_spark(master), arguments.min_workers, given=given)
    except (RunStoppedError, RequirementError, WorkerError, KeyboardInterrupt):
        # A scheduler reads the outcome whatever it was.
        if arguments.json and folder.is_started():
            print(json.dumps(folder.status()), flush=True)
        raise
    status = folder.status()
    print_result(
        arguments, status, f"{metrics_line(status['metrics'])}\nThe model is in {folder.model}, beside report.html"
    )


def needs(arguments: Namespace, dry_run: bool) -> Needs:
    from sparkdl_sync.driver.given_tables import locate_table
    from sparkdl_sync.driver.table_copies import is_read_as_table
    from sparkdl_sync.driver.training import fetch_weights, request_for_table
    from sparkdl_sync.driver.training_plan import plan_training

    run = locate(arguments.run)
    meant = earlier_runs.resolved(unchecked(arguments.recipe, parse_pairs(arguments.settings)), RunFolder(run))
    arguments.settings = [*arguments.settings, *(f"{name}={path or 'null'}" for name, path in meant.items())]
    config = resolve(arguments.recipe, parse_pairs(arguments.settings))
    data = locate_table(arguments.data)
    if isinstance(data, str) or is_read_as_table(config, data):
        request = request_for_table(config, data, run, arguments.workers, arguments.min_workers, fetch=not dry_run)
        return one_gang(arguments, request)
    plan = plan_training(config, data, run, arguments.workers, arguments.min_workers)
    if not dry_run:
        fetch_weights(plan)  # A driver on the cluster may have no internet.
    return one_gang(arguments, plan.request)
