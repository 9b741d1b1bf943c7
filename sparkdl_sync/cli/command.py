"""What a command is made of. Each module of `commands` defines one."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparkdl_sync.cluster.launch.launcher import Request

DEFAULT_WORKERS = 2


@dataclass(frozen=True)
class Needs:
    """What a submitted command asks of the cluster."""

    gang: Request | None = None  # None for a command that runs ordinary Spark tasks
    can_use_gpus: bool = True


@dataclass(frozen=True)
class Command:
    """One command of `sparkdl-sync`.

    Attributes:
        name: What the user types.
        summary: Its line in the help.
        add_options: Declares its arguments and options.
        run: Does the work and prints the result. It may return an exit code.
        needs: Lets `submit` take the command. Given the arguments, and whether this is a dry run, it makes the
            checks that the driver will make, so that a mistake costs no wait in a queue.
        paths: The arguments that `submit` makes absolute, because the driver may run on another host.
    """

    name: str
    summary: str
    add_options: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], int | None]
    needs: Callable[[Namespace, bool], Needs] | None = None
    paths: tuple[str, ...] = ()


def one_gang(arguments: Namespace, request: Request) -> Needs:
    """Ask for one gang, and write its size into `arguments`. YARN must be told a size even if the user gave none."""
    arguments.workers = request.workers or max(request.least or 1, min(DEFAULT_WORKERS, request.most))
    return Needs(replace(request, workers=arguments.workers))
