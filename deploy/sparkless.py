"""Prepares and trains without Spark, for tests and for benchmarks on a machine that has no Java."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from deploy.local_launcher import LocalLauncher
from sparkdl_sync.api.results import Run
from sparkdl_sync.cluster.launch.launcher import Launcher, Request
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.dataset.writing import preparation, staging
from sparkdl_sync.driver.gangs import GangSource
from sparkdl_sync.driver.training import train
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.runs.messages import Send
from sparkdl_sync.sources import layouts
from sparkdl_sync.sources.layouts import given
from sparkdl_sync.sources.layouts.labels import Hints
from sparkdl_sync.storage import PathLike, locate
from sparkdl_sync.worker.jobs import Job


@dataclass(frozen=True)
class Call(Job):
    """A job that calls `function(argument, placement, send)` in each worker, with no back end initialised."""

    function: Callable[[Any, Placement, Send], Any]
    argument: Any = None

    def execute(self, placement: Placement, send: Send) -> Any:
        return self.function(self.argument, placement, send)


def in_this_process(title: str, unit: str, function: Callable[[Any], Any], items: Sequence[Any], weight: Any) -> Any:
    """Map a function over items here, where `prepare` would use Spark's executors."""
    return list(map(function, items))


def write_dataset(source: PathLike, dataset: Path, mapper: Any = in_this_process, **options: Any) -> Path:
    """Take the steps of `prepare`. `mapper` does the executors' work."""
    hints = Hints(**{name: options.pop(name) for name in asdict(Hints()) if name in options})
    with staging.staged(locate(dataset), overwrite=True) as stage:
        tree = given.list_source(locate(source), stage.work, mapper)
        found = layouts.detect(tree, hints)
        preparation.write_dataset(tree, found, stage, preparation.Options(**options), mapper)
    return dataset


def plain_processes(request: Request) -> contextlib.AbstractContextManager[Launcher]:
    """Give a gang of fresh processes on this machine. This function is a `GangSource`."""
    return contextlib.nullcontext(LocalLauncher(request.workers or 1, request.device))


def train_locally(
    dataset: PathLike,
    run: PathLike,
    workers: int,
    recipe: str = "small-images",
    *,
    gangs: GangSource = plain_processes,
    **settings: Any,
) -> Run:
    """Train without Spark, on CPUs unless `device` says otherwise."""
    config = resolve(recipe, {"device": "cpu"} | settings)
    train(config, locate(dataset), locate(run), workers, gangs)
    return Run(run)
