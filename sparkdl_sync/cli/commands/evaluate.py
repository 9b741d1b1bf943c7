"""The command `evaluate`."""

from argparse import ArgumentParser, Namespace

from sparkdl_sync.cli import options
from sparkdl_sync.cli.needs import Needs, one_gang
from sparkdl_sync.cli.output import print_result
from sparkdl_sync.report.terminal import metrics_line
from sparkdl_sync.storage import locate

PATHS = ("run", "data")


def add_options(parser: ArgumentParser) -> None:
    options.add_master(parser)
    options.add_json(parser)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--data", required=True, metavar="DATASET", help="a dataset from prepare, or a table")
    parser.add_argument("--split", default="val", help="the split to measure (default: val)")
    options.add_workers(parser)
    options.add_device(parser)


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.driver.evaluation import evaluate
    from sparkdl_sync.driver.gangs import on_spark
    from sparkdl_sync.driver.given_tables import locate_table

    run = locate(arguments.run)
    dataset = locate_table(arguments.data)
    master = arguments.master
    metrics = evaluate(
        run, dataset, arguments.split, arguments.workers, on_spark(master), arguments.device, master=master
    )
    print_result(arguments, metrics, metrics_line(metrics))


def needs(arguments: Namespace, dry_run: bool) -> Needs:
    from sparkdl_sync.driver.evaluation import check_evaluation
    from sparkdl_sync.driver.given_tables import locate_table

    run = locate(arguments.run)
    dataset = locate_table(arguments.data)
    request = check_evaluation(run, dataset, arguments.split, arguments.workers, arguments.device)
    return one_gang(arguments, request)
