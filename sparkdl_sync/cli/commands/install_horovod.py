"""The command `install-horovod`."""

from argparse import ArgumentParser, Namespace

from sparkdl_sync.cli.command import Command
from sparkdl_sync.console import say


def _add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="build again, even if a build is cached")
    parser.add_argument("--nccl", action="store_true", help="build for GPUs, fetching a CUDA compiler if need be")


def _run(arguments: Namespace) -> None:
    from sparkdl_sync.cluster.provision import horovod_build

    horovod_build.install(say, force=arguments.force, nccl=arguments.nccl)


COMMAND = Command("install-horovod", "build Horovod for the installed torch", _add_options, _run)
