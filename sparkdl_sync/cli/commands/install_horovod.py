"""The command `install-horovod`."""

from argparse import ArgumentParser, Namespace

from sparkdl_sync.cluster.provision import horovod_build
from sparkdl_sync.console import say


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="build again, even if a build is cached")
    parser.add_argument("--nccl", action="store_true", help="build for GPUs, fetching a CUDA compiler if need be")


def execute(arguments: Namespace) -> None:
    horovod_build.install(say, force=arguments.force, nccl=arguments.nccl)
