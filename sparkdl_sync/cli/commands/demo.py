"""The command `demo`."""

import shlex
from argparse import ArgumentParser, Namespace

from sparkdl_sync.cli import options
from sparkdl_sync.cli.output import print_result
from sparkdl_sync.storage import locate


def add_options(parser: ArgumentParser) -> None:
    options.add_master(parser)
    options.add_json(parser)
    parser.add_argument(
        "--out", default="sparkdl-demo", metavar="FOLDER", help="for the results (default: %(default)s)"
    )


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.api.demo import demo

    run = demo(locate(arguments.out), arguments.master)
    metrics = run.metrics
    text = (
        f"\nAccuracy: {metrics['val_top1']:.1%} on {metrics['val_count']} validation images\n"
        f"Results:  {run.path}, with report.html\n"
        f"Next:     sparkdl-sync status {shlex.quote(run.path)}"
    )
    print_result(arguments, run.status | {"run": run.path}, text)
