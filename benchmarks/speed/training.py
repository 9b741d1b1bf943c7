"""Images a second in training, past the first steps."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyspark.ml.torch.distributor import TorchDistributor

import sparkdl_sync as sds
from benchmarks.speed import peers
from benchmarks.speed.contest import Contest, garment_files, photographs, spark, steps_a_second
from sparkdl_sync.cluster.launch.local import LocalLauncher
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.driver.training import train
from sparkdl_sync.storage import locate

GARMENTS = 12_800
_SMALL = peers.Job(GARMENTS, batch_size=128, warm_up=20, steps=400)


def ours(recipe: str, data: sds.Dataset, job: peers.Job, workers: int = 2, **settings: Any) -> float:
    with tempfile.TemporaryDirectory() as run:
        settings |= {"batch_size": job.batch_size, "max_steps": job.steps, "device": "cpu"}
        sds.fit(recipe, data=data, run=run, workers=workers, **settings)
        return job.batch_size * steps_a_second(Path(run), job.warm_up)


def distributor(job: peers.Job, workers: int = 2) -> float:
    speed: Any = TorchDistributor(workers, local_mode=False, use_gpu=False).run(peers.with_ddp, job)
    return float(speed)


def horovod(job: peers.Job) -> float:
    return sds.run(peers.with_horovod, args=[job], workers=2, backend="horovod", device="cpu")[0]


def _on_cpus(recipe: str, data: sds.Dataset, job: peers.Job) -> Contest:
    sides = {
        "ours": functools.partial(ours, recipe, data, job),
        "baseline": functools.partial(distributor, job),
        "DistributedOptimizer": functools.partial(horovod, job),
    }
    return Contest("images/s", sides, [("ours", "DistributedOptimizer")])


@contextlib.contextmanager
def small_images(folder: Path) -> Iterator[Contest]:
    with spark():
        yield _on_cpus("small-images", sds.prepare(garment_files(folder / "idx", GARMENTS), folder / "data"), _SMALL)


@contextlib.contextmanager
def resnet50(folder: Path) -> Iterator[Contest]:
    source = photographs(folder / "photos", 400)
    with spark():
        job = peers.Job(str(source / "train"), batch_size=64, warm_up=1, steps=3)
        yield _on_cpus("imagenet-1h", sds.prepare(source, folder / "data"), job)


@contextlib.contextmanager
def scaling(folder: Path) -> Iterator[Contest]:
    """Both sides are our own training, with one core and 64 images a step for each process."""
    data = sds.prepare(garment_files(folder / "idx", GARMENTS), folder / "data")

    def gang(workers: int) -> float:
        launcher = LocalLauncher(workers, "cpu")
        launcher._resources = [replace(a, cores=1) for a in launcher._resources]
        config = resolve("small-images", {"batch_size": 64 * workers, "max_steps": 200, "device": "cpu"})
        with tempfile.TemporaryDirectory() as run:
            train(config, locate(data), locate(run), workers, lambda _: contextlib.nullcontext(launcher))
            return config.batch_size * steps_a_second(Path(run), _SMALL.warm_up)

    def independent() -> float:
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(gang, [1, 1]))

    yield Contest("images/s", {"ours": lambda: gang(2), "baseline": independent}, rounds=7)
