"""The command `run`."""

from argparse import ArgumentParser, Namespace

from sparkdl_sync.cli import options
from sparkdl_sync.cli.needs import DEFAULT_WORKERS, Needs
from sparkdl_sync.cli.output import print_result
from sparkdl_sync.runs import own_loops
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.scripts import Script
from sparkdl_sync.storage import locate

PATHS = ("script", "run")


def add_options(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s SCRIPT --run RUN [options] [-- ARGS]"
    parser.set_defaults(passed_on=[])
    options.add_master(parser)
    options.add_json(parser)
    add = parser.add_argument
    add("script", metavar="SCRIPT", help="a script for torchrun or horovodrun; its own arguments follow --")
    add("--run", required=True, metavar="RUN", help="the folder for the status, the logs and the script's files")
    options.add_workers(parser)
    add("--retries", type=options.at_least(0), default=3, metavar="N", help="launches after a loss (default: 3)")
    add("--backend", choices=["auto", "horovod", "torch"], default="auto", help="what is initialised beforehand")
    options.add_device(parser)


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.api.functions import run

    given = {name: getattr(arguments, name) for name in ("run", "workers", "retries", "backend", "device", "master")}
    run(arguments.script, args=arguments.passed_on, **given)
    folder = RunFolder(locate(arguments.run))
    print_result(arguments, folder.status(), f"What the script wrote by relative paths is in {folder.root / 'work'}")


def needs(arguments: Namespace, dry_run: bool) -> Needs:
    from sparkdl_sync.cluster.launch.launcher import Request
    from sparkdl_sync.driver.gangs import check_request

    check_request(arguments.workers, arguments.backend)
    script = Script.read(locate(arguments.script), arguments.passed_on)
    folder = RunFolder(locate(arguments.run))
    own_loops.require_usable(folder)
    if not dry_run:
        with folder.writing():  # A driver on the cluster cannot see this machine's files.
            arguments.script = str(script.copy_to(folder.data / f"code-{script.digest[:16]}"))
    arguments.workers = arguments.workers or DEFAULT_WORKERS
    return Needs(Request(arguments.workers, arguments.workers, arguments.device))
