"""The command `pack`."""

from argparse import ArgumentParser, Namespace

from sparkdl_sync.cli import options
from sparkdl_sync.cli.output import print_result
from sparkdl_sync.driver.submission import pack
from sparkdl_sync.storage import locate


def add_options(parser: ArgumentParser) -> None:
    options.add_json(parser)
    add = parser.add_argument
    add(
        "out",
        nargs="?",
        metavar="OUT",
        help="a .tar or .tar.gz file, or a folder (default: the cache that submit uses)",
    )
    add("--cpu", action="store_true", help="leave out the NVIDIA libraries that only GPUs need")
    add("--exclude", action="append", default=[], metavar="PACKAGE", help="leave out a package")


def execute(arguments: Namespace) -> None:
    out = locate(arguments.out) if arguments.out else None
    archive = pack(out, gpu=not arguments.cpu, exclude=arguments.exclude)
    print_result(arguments, {"archive": str(archive)}, str(archive))
