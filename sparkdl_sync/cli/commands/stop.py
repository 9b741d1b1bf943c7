"""The command `stop`."""

from argparse import Namespace

from sparkdl_sync.cli.command import Command
from sparkdl_sync.cli.commands import status
from sparkdl_sync.cli.output import print_result
from sparkdl_sync.storage import locate


def _run(arguments: Namespace) -> None:
    from sparkdl_sync.driver.stopping import stop
    from sparkdl_sync.runs.folder import RunFolder

    run = locate(arguments.run)
    stop(run)
    if RunFolder(run).is_started():
        status.COMMAND.run(arguments)
    else:
        print_result(arguments, {"state": "stopped"}, "It stopped before its first step.")


COMMAND = Command("stop", "make a run checkpoint and stop", status.COMMAND.add_options, _run)
