"""Steps a second of ResNet-18 between two network namespaces, with 32 images of 64 pixels for each worker."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sparkdl_sync as sds
from benchmarks.speed import careful
from benchmarks.speed.contest import Contest, garment_files, in_gang, require_namespaces, steps_a_second
from benchmarks.speed.typical import Job
from deploy.namespaces import Network, SpreadLauncher
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.driver.training import train
from sparkdl_sync.storage import locate

GARMENTS = 6400
SETTINGS = {"model": "resnet18", "image.size": 64, "batch_size": 64, "device": "cpu"}


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    require_namespaces()
    data = sds.prepare(garment_files(folder / "idx", GARMENTS), folder / "data")

    def side(mbit: int | None, steps: int, **settings: Any) -> float:
        config = resolve("small-images", SETTINGS | settings | {"max_steps": steps + 1})
        with Network() as network, tempfile.TemporaryDirectory() as run:
            if mbit:
                network.limit(mbit)
            with network.on(1):
                launcher = SpreadLauncher(network, [2, 3])
                train(config, locate(data), locate(run), 2, lambda _: contextlib.nullcontext(launcher))
            return steps_a_second(Path(run), 1, last=steps)

    def with_ddp() -> float:
        job = Job(GARMENTS, batch_size=64, warm_up=3, steps=33)
        with Network() as network:
            network.limit(100)
            with network.on(1):
                return in_gang(careful.resnet18_with_powersgd, job, SpreadLauncher(network, [2, 3])) / job.batch_size

    # A checkpoint gathers PowerSGD's errors over the link. That is by default 1% of a long run, not of this one.
    rare = {"every_seconds": 300}
    sides = {
        "ours": lambda: side(100, 30, compression="powersgd", checkpoint=rare),
        "baseline": with_ddp,
        "uncompressed": lambda: side(100, 3),
        "unlimited": lambda: side(None, 30),
        "float16": lambda: side(100, 3, compression="float16"),
        "no overlap": lambda: side(100, 3, exchange={"bucket_mb": 1000}),
    }
    pairs = [
        ("ours", "uncompressed"),
        ("unlimited", "ours"),
        ("float16", "uncompressed"),
        ("uncompressed", "no overlap"),
    ]
    yield Contest("steps/s", sides, pairs, once=list(sides)[2:])
