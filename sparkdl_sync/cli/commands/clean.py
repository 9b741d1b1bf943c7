"""The command `clean`."""

from argparse import ArgumentParser, Namespace

from sparkdl_sync.cli import options
from sparkdl_sync.cli.output import print_result
from sparkdl_sync.console import count
from sparkdl_sync.storage import locate


def add_options(parser: ArgumentParser) -> None:
    options.add_json(parser)
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="a folder of runs or datasets, or one of them")
    add(
        "--keep", type=options.at_least(0), required=True, metavar="N", help="finished runs and versions to leave whole"
    )
    add("--dry-run", action="store_true", help="list what would be freed, and delete nothing")


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.driver.cleaning import clean

    freed = clean(locate(arguments.folder), arguments.keep, dry_run=arguments.dry_run)
    total = sum(freed.values())
    lines = [f"{size / 1e6:10,.1f} MB  {place}" for place, size in freed.items()]
    lines.append(
        f"{'Would free' if arguments.dry_run else 'Freed'} {total / 1e6:,.1f} MB in {count(len(freed), 'place')}."
    )
    facts = {"bytes": total, "freed": {str(place): size for place, size in freed.items()}, "dry_run": arguments.dry_run}
    print_result(arguments, facts, "\n".join(lines))
