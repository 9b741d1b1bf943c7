"""The command `stop`."""

from argparse import Namespace

from sparkdl_sync.cli.commands import status
from sparkdl_sync.cli.output import print_result
from sparkdl_sync.driver.stopping import stop
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate

add_options = status.add_options


def execute(arguments: Namespace) -> None:
    run = locate(arguments.run)
    stop(run)
    if RunFolder(run).is_started():
        status.execute(arguments)
    else:
        print_result(arguments, {"state": "stopped"}, "It stopped before its first step.")
