"""What a submitted command asks of the cluster."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sparkdl_sync.cluster.launch.launcher import Request

DEFAULT_WORKERS = 2


@dataclass(frozen=True)
class Needs:
    gang: Request | None = None  # None for a command that runs ordinary Spark tasks
    can_use_gpus: bool = True


def one_gang(arguments: Namespace, request: Request) -> Needs:
    """Ask for one gang, and write its size into `arguments`. YARN must be told a size even if the user gave none."""
    arguments.workers = request.workers or max(request.least or 1, min(DEFAULT_WORKERS, request.most))
    return Needs(replace(request, workers=arguments.workers))
