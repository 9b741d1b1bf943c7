"""The command `plan`."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from sparkdl_sync.cli import options
from sparkdl_sync.cli.needs import Needs, one_gang
from sparkdl_sync.cli.options import amount, at_least
from sparkdl_sync.cli.output import aligned, print_result
from sparkdl_sync.config.resolve import parse_pairs, resolve
from sparkdl_sync.console import count
from sparkdl_sync.schedule.footprint import gigabytes
from sparkdl_sync.storage import locate

_ADVICE = {
    "compute": "computing, so more or faster workers help",
    "loading": "loading data. Give workers more cores, or prepare with --max-side",
    "exchange": "the exchange of gradients. Try compression=powersgd, a larger batch or a faster network",
    "stragglers": "waiting for the slowest worker. A larger batch evens that out",
}
PATHS = ("data",)


def add_options(parser: ArgumentParser) -> None:
    number = amount({"": 1}, "2.5")
    gigabits = amount({"": 1, "mbit": 1e-3, "mbps": 1e-3, "gbit": 1, "gbps": 1}, "100mbit or 25gbit")
    seconds = amount({"us": 1e-6, "ms": 1e-3, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}, "50us, 30m or 8h")
    options.add_master(parser)
    options.add_json(parser)
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="as for train")
    add("settings", nargs="*", default=[], metavar="key=value", help="changes to the recipe")
    add("--data", metavar="DATASET", help="the dataset or the table to measure on")
    add("--workers", type=at_least(1), metavar="N", help="to measure on (default: 2 if they fit)")
    add("--network", type=gigabits, metavar="SPEED", help="of each host (default: measured across hosts, or 10gbit)")
    add("--latency", type=seconds, metavar="TIME", help="from one host to the next (default: 50us)")
    add("--workers-per-host", type=at_least(1), metavar="N", help="default: as when measuring, or 8")
    add("--images-per-second", type=number, metavar="X", help="what one worker trains; then nothing is measured")
    add("--loaded-per-second", type=number, metavar="X", help="the images that one worker can load")
    add("--samples", type=at_least(1), metavar="N", help="training images, if not those of --data")
    add("--price", type=number, metavar="X", help="of one worker for an hour")
    add("--deadline", type=seconds, metavar="TIME", help="recommend the cheapest size that is done by then")
    add("--budget", type=number, metavar="X", help="money, or GPU-hours if there is no price")


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.driver import planning
    from sparkdl_sync.driver.gangs import on_spark
    from sparkdl_sync.recipes.registry import recipe_of

    config = resolve(arguments.recipe, parse_pairs(arguments.settings))
    given = planning.Given(
        compute=arguments.images_per_second,
        load=arguments.loaded_per_second,
        bits_a_second=arguments.network * 1e9 if arguments.network else None,
        latency=arguments.latency,
        workers_a_host=arguments.workers_per_host,
        samples=arguments.samples,
    )
    data = locate(arguments.data) if arguments.data else None
    with planning.dataset_to_time(config, data, arguments.master, arguments.workers) as dataset:
        model = planning.model_of(config, dataset, given, arguments.workers, on_spark(arguments.master))
    facts = planning.facts(model, arguments.price, arguments.deadline, arguments.budget)
    lines = [
        _speeds(facts, "images" if recipe_of(config).reads_images else "rows"),
        _table(facts, arguments),
        _recommendation(facts, arguments),
    ]
    if config.growth.enabled:
        lines.append("This is for the first batch size; a batch that grows needs fewer steps.")
    print_result(arguments, facts, "\n".join(lines))


def needs(arguments: Namespace, dry_run: bool) -> Needs:
    from sparkdl_sync.driver.planning import request_for_timing

    config = resolve(arguments.recipe, parse_pairs(arguments.settings))
    data = locate(arguments.data) if arguments.data else None
    return one_gang(arguments, request_for_timing(config, data, arguments.workers))


def _speeds(facts: Mapping[str, Any], unit: str) -> str:
    loading = f" and loads {_rounded(facts['loaded_per_second'])}" if facts["loaded_per_second"] else ""
    return (
        f"A worker trains {_rounded(facts['images_per_second'])} {unit} a second{loading}, and exchanges "
        f"{_rounded(facts['bytes_per_step'] / 1e6)} MB in a step. A host has "
        f"{count(facts['workers_per_host'], 'worker')} of {gigabytes(facts['device_memory_mb'])} "
        f"and {facts['network_gbit']:.3g} Gbit/s."
    )


def _table(facts: Mapping[str, Any], arguments: Namespace) -> str:
    cost = "cost" if arguments.price else ""
    table = [["workers", "batch", "shard", "state", "time", "efficiency", "GPU-hours", cost, "bottleneck"]]
    footnote = ""
    for row in facts["forecasts"]:
        batch = f"{row['batch_size']:,}"
        if row["batch_size"] != facts["batch_size"]:
            batch += "*"
            footnote = "\n* So many workers need a larger batch than the recipe's, which changes the result."
        speed = [_duration(row["seconds"]), f"{row['efficiency']:.0%}"]
        costs = [_rounded(row["gpu_hours"]), _rounded(row["cost"])]
        outcome = [*speed, *costs, row["bottleneck"]] if row["fits"] else ["", "", "", "", "does not fit"]
        table.append([f"{row['workers']:,}", batch, row["shard"], gigabytes(row["state_mb"]), *outcome])
    return aligned(table) + footnote


def _recommendation(facts: Mapping[str, Any], arguments: Namespace) -> str:
    chosen = facts["recommended"]
    if not chosen:
        limits = " and ".join(f"the {name}" for name in ("deadline", "budget") if getattr(arguments, name))
        wish = f"meets {limits}" if limits else "holds the model"
        return f"At batch_size={facts['batch_size']}, no number of workers {wish}."
    cost = f", for {_rounded(chosen['cost'])}" if chosen["cost"] else ""
    return (
        f"Use {count(chosen['workers'], 'worker')}: {_duration(chosen['seconds'])} at {chosen['efficiency']:.0%} "
        f"efficiency{cost}. The bottleneck is {_ADVICE[chosen['bottleneck']]}."
    )


def _rounded(value: float | None) -> str:
    """Write a number with at least three significant digits."""
    if not value:
        return ""
    decimals = max(0, 2 - math.floor(math.log10(value)))
    return f"{value:,.{decimals}f}"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{_rounded(seconds / length)} {unit}"
    return f"{_rounded(seconds)} s"
