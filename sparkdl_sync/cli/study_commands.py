"""`sweep` and `plan`: their options, and what they print."""

from __future__ import annotations

import json
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from sparkdl_sync.cli.option_types import amount, at_least
from sparkdl_sync.console import count, one_line, printable
from sparkdl_sync.storage import locate

_ADVICE = {
    "compute": "computing, so more or faster workers help",
    "loading": "loading data. Give workers more cores, or prepare with --max-side",
    "exchange": "the exchange of gradients. Try compression=powersgd, a larger batch or a faster network",
    "stragglers": "waiting for the slowest worker. A larger batch evens that out",
}


def sweep_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a recipe, or a sweep: large-batch-fashion, large-batch-imagenet or a file")
    add("settings", nargs="*", default=[], metavar="key=value", help="changes for every run")
    add("--data", required=True, metavar="DATASET", help="a dataset from prepare, or Parquet")
    add("--out", required=True, metavar="FOLDER", help="for the runs, the table and the plots")
    add("--vary", action="append", default=[], metavar="KEY=A,B", help="values to try; several make a grid")
    add("--seeds", type=at_least(1), metavar="N", help="runs of each case (default: the file's, or 1)")
    add("--workers", type=at_least(1), metavar="N", help="for each run (default: 1)")
    add("--parallel", type=at_least(1), metavar="N", help="runs side by side (default: as many as fit)")


def plan_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    number = amount({"": 1}, "2.5")
    bits = amount({"": 1, "mbit": 1e-3, "mbps": 1e-3, "gbit": 1, "gbps": 1}, "100mbit or 25gbit")
    seconds = amount({"us": 1e-6, "ms": 1e-3, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}, "50us, 30m or 8h")
    add("recipe", metavar="RECIPE", help="as for train")
    add("settings", nargs="*", default=[], metavar="key=value", help="changes to the recipe")
    add("--data", metavar="DATASET", help="the dataset to measure on")
    add("--workers", type=at_least(1), metavar="N", help="to measure on (default: 2 if they fit)")
    add("--network", type=bits, metavar="SPEED", help="of each host (default: measured across hosts, or 10gbit)")
    add("--latency", type=seconds, metavar="TIME", help="from one host to the next (default: 50us)")
    add("--workers-per-host", type=at_least(1), metavar="N", help="default: as when measuring, or 8")
    add("--images-per-second", type=number, metavar="X", help="what one worker trains; then nothing is measured")
    add("--loaded-per-second", type=number, metavar="X", help="the images that one worker can load")
    add("--samples", type=at_least(1), metavar="N", help="training images, if not those of --data")
    add("--price", type=number, metavar="X", help="of one worker for an hour")
    add("--deadline", type=seconds, metavar="TIME", help="recommend the cheapest size that is done by then")
    add("--budget", type=number, metavar="X", help="money, or GPU-hours if there is no price")


def cases_of(arguments: Namespace) -> Any:
    from sparkdl_sync.config.resolve import parse_pairs
    from sparkdl_sync.config.sweep import cases

    return cases(arguments.recipe, parse_pairs(arguments.settings), arguments.vary, arguments.seeds)


def sweep(arguments: Namespace) -> None:
    from sparkdl_sync.driver.gangs import on_spark
    from sparkdl_sync.driver.sweeping import sweep
    from sparkdl_sync.report import sweep as view

    data = locate(arguments.data)
    out = locate(arguments.out)
    workers = arguments.workers or 1
    rows, error = sweep(cases_of(arguments), data, out, workers, arguments.parallel, on_spark(arguments.master))
    text = _aligned([view.HEADER, *map(view.cells, rows)])
    text += f"\nThe plots are in {out}/sweep.html" * any(row.errors for row in rows)
    print(json.dumps(view.facts(rows)) if arguments.json else printable(text), flush=True)
    if error:
        raise error


def plan(arguments: Namespace) -> None:
    from sparkdl_sync.config.resolve import parse_pairs, resolve
    from sparkdl_sync.driver import planning
    from sparkdl_sync.driver.gangs import on_spark

    config = resolve(arguments.recipe, parse_pairs(arguments.settings))
    speeds = arguments.images_per_second, arguments.loaded_per_second
    bits = arguments.network and arguments.network * 1e9
    given = planning.Given(*speeds, bits, arguments.latency, arguments.workers_per_host, arguments.samples)
    data = locate(arguments.data) if arguments.data else None
    model = planning.model_of(config, data, given, arguments.workers, on_spark(arguments.master))
    facts = planning.facts(model, arguments.price, arguments.deadline, arguments.budget)
    note = "\nThis is for the first batch size; a batch that grows needs fewer steps." * config.growth.enabled
    print(json.dumps(facts) if arguments.json else _plan_text(facts, arguments) + note, flush=True)


def _plan_text(facts: Mapping[str, Any], arguments: Namespace) -> str:
    table = [["workers", "batch", "time", "efficiency", "GPU-hours", "cost" * bool(arguments.price), "bottleneck"]]
    for row in facts["forecasts"]:
        batch = f"{row['batch_size']:,}" + "*" * (row["batch_size"] != facts["batch_size"])
        sizes = [f"{row['workers']:,}", batch, _duration(row["seconds"]), f"{row['efficiency']:.0%}"]
        table.append([*sizes, _rounded(row["gpu_hours"]), _rounded(row["cost"]), row["bottleneck"]])
    loading = f" and loads {_rounded(facts['loaded_per_second'])}" if facts["loaded_per_second"] else ""
    lines = [
        f"A worker trains {_rounded(facts['images_per_second'])} images a second{loading}, and exchanges "
        f"{_rounded(facts['bytes_per_step'] / 1e6)} MB in a step. A host has "
        f"{count(facts['workers_per_host'], 'worker')} and {facts['network_gbit']:.3g} Gbit/s.",
        _aligned(table),
    ]
    if any("*" in row[1] for row in table):
        lines.append("* So many workers need a larger batch than the recipe's, which changes the result.")
    if chosen := facts["recommended"]:
        cost = f", for {_rounded(chosen['cost'])}" if chosen["cost"] else ""
        lines.append(
            f"Use {count(chosen['workers'], 'worker')}: {_duration(chosen['seconds'])} at {chosen['efficiency']:.0%} "
            f"efficiency{cost}. The bottleneck is {_ADVICE[chosen['bottleneck']]}."
        )
    else:
        limits = " and ".join(f"the {name}" for name in ("deadline", "budget") if getattr(arguments, name))
        lines.append(f"At batch_size={facts['batch_size']}, no number of workers meets {limits}.")
    return "\n".join(lines)


def _rounded(value: float | None) -> str:
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}" if value else ""


def _duration(seconds: float) -> str:
    unit, size = next(
        (u, s) for u, s in (("days", 86400), ("h", 3600), ("min", 60), ("s", 1)) if seconds >= 2 * s or s == 1
    )
    return f"{_rounded(seconds / size)} {unit}"


def _aligned(table: Sequence[Sequence[str]]) -> str:
    table = [list(map(one_line, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True) if w).rstrip() for row in table)
