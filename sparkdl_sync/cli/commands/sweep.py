"""The command `sweep`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sparkdl_sync.cli import options
from sparkdl_sync.cli.needs import Needs
from sparkdl_sync.cli.options import at_least
from sparkdl_sync.cli.output import aligned, print_result
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.config import space
from sparkdl_sync.config.resolve import parse_pairs
from sparkdl_sync.config.sweep import Case, cases
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import locate

if TYPE_CHECKING:
    from sparkdl_sync.api.searches import SearchCall

_PARALLEL_ON_YARN = 2
PATHS = ("data", "out")


def add_options(parser: ArgumentParser) -> None:
    options.add_master(parser)
    options.add_json(parser)
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a recipe, a sweep's file, or a built-in sweep such as large-batch-methods")
    add("settings", nargs="*", default=[], metavar="key=value", help="changes for every run")
    add("--data", required=True, metavar="DATASET", help="a dataset from prepare, or Parquet; for a search, any table")
    add("--out", required=True, metavar="FOLDER", help="for the runs, the table and the plots")
    add("--vary", action="append", default=[], metavar="KEY=A,B", help="values to try; several make a grid")
    add(
        "--trials", type=at_least(1), metavar="N", help="search with so many runs; --vary then takes LOW:HIGH[:log] too"
    )
    add("--seeds", type=at_least(1), metavar="N", help="runs of each case (default: the file's, or 1)")
    add("--workers", type=at_least(1), metavar="N", help="for each run (default: 1)")
    add("--parallel", type=at_least(1), metavar="N", help="runs side by side (default: as many as fit)")


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.driver.gangs import on_spark
    from sparkdl_sync.driver.sweeping import sweep
    from sparkdl_sync.report import sweep as view

    if arguments.trials:
        return _search(arguments)
    data = locate(arguments.data)
    out = locate(arguments.out)
    workers = arguments.workers or 1
    rows, error = sweep(_cases(arguments), data, out, workers, arguments.parallel, on_spark(arguments.master))
    text = aligned([view.HEADER, *map(view.cells, rows)])
    if any(row.errors for row in rows):
        text += f"\nThe plots are in {out}/sweep.html"
    print_result(arguments, view.facts(rows), text)
    if error:
        raise error


def needs(arguments: Namespace, dry_run: bool) -> Needs:
    """Ask for the workers of all the runs that go side by side, each as large as the most demanding run needs."""
    from sparkdl_sync.driver.sweeping import unfinished
    from sparkdl_sync.driver.training import fetch_weights

    if arguments.trials:
        return Needs(_search_call(arguments).request)
    workers = arguments.workers or 1
    members = unfinished(_cases(arguments), locate(arguments.data), locate(arguments.out), workers)
    if not members:
        return Needs(Request(workers, workers, "cpu"))
    if not dry_run:
        for member in members:
            fetch_weights(member.plan)
    total = workers * min(arguments.parallel or _PARALLEL_ON_YARN, len(members))
    largest = max((member.plan.request for member in members), key=lambda request: request.wanted_mb(1, cuda=False))
    return Needs(replace(largest, workers=total, most=total))


def _cases(arguments: Namespace) -> Sequence[Case]:
    return cases(arguments.recipe, parse_pairs(arguments.settings), arguments.vary, arguments.seeds)


def _search(arguments: Namespace) -> None:
    from sparkdl_sync.driver.gangs import on_spark
    from sparkdl_sync.driver.table_copies import GivenData
    from sparkdl_sync.report import search as view

    call = _search_call(arguments)
    table, best = call.run(GivenData(arguments.data), on_spark(arguments.master), arguments.master)
    text = aligned(view.cells(table, list(call.space), str(call.config.best_metric)))
    text += f"\nThe best is {best.path}, and the plots are in {call.out}/sweep.html"
    print_result(arguments, {"trials": table, "best": best.path}, text)


def _search_call(arguments: Namespace) -> SearchCall:
    from sparkdl_sync.api.fitting import Fitting
    from sparkdl_sync.api.searches import SearchCall

    if arguments.seeds or not arguments.vary:
        raise UsageError("--trials takes one --vary or more, such as --vary lr.base=3e-4:1e-2:log, and no --seeds.")
    fitting = Fitting.of(arguments.recipe, {}, parse_pairs(arguments.settings))
    varied = dict(map(space.parse, arguments.vary))
    out = locate(arguments.out)
    return SearchCall.of(fitting, varied, out, arguments.trials, arguments.parallel, arguments.workers or 1)
