"""Samples a second in training, past the first steps."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyspark.ml.torch.distributor import TorchDistributor

import sparkdl_sync as sds
from benchmarks.speed import busy_core, careful, typical
from benchmarks.speed.contest import Contest, garment_files, in_gang, number_table, photographs, spark, steps_a_second
from deploy.local_launcher import LocalLauncher
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.driver.training import train
from sparkdl_sync.storage import locate

GARMENTS = 12_800
ROWS = 200_000
# The recipe's eight epochs, in which each of our workers decodes every image once.
_SMALL = typical.Job(GARMENTS, batch_size=128, warm_up=20, steps=800)


def ours(recipe: Any, data: Any, job: typical.Job, around: Any = contextlib.nullcontext, **settings: Any) -> float:
    with tempfile.TemporaryDirectory() as run, around(Path(run)):
        settings |= {"batch_size": job.batch_size, "max_steps": job.steps, "device": "cpu"}
        sds.fit(recipe, data=data, run=run, workers=2, **settings)
        return job.batch_size * steps_a_second(Path(run), job.warm_up)


def distributor(job: typical.Job) -> float:
    speed: Any = TorchDistributor(2, local_mode=False, use_gpu=False).run(typical.with_ddp, job)
    return float(speed)


def horovod(job: typical.Job) -> float:
    return sds.run(typical.with_horovod, args=[job], workers=2, backend="horovod", device="cpu")[0]


@contextlib.contextmanager
def small_images(folder: Path) -> Iterator[Contest]:
    with spark():
        data = sds.prepare(garment_files(folder / "idx", GARMENTS), folder / "data")
        sides = {
            "ours": lambda: ours("small-images", data, _SMALL, image={"flip": True}),
            "baseline": lambda: in_gang(careful.small_images, _SMALL),
            "forward and backward alone": lambda: in_gang(careful.small_images_alone, _SMALL),
            "a typical DDP": lambda: distributor(_SMALL),
            "a typical Horovod": lambda: horovod(_SMALL),
        }
        others = list(sides)[2:]
        yield Contest("images/s", sides, [("ours", side) for side in others], rounds=3, once=others[1:])


@contextlib.contextmanager
def unequal(folder: Path) -> Iterator[Contest]:
    """Each worker is bound to a core, and a busy loop shares the second."""
    job = typical.Job(GARMENTS, batch_size=512, warm_up=20, steps=125)

    def bound(**settings: Any) -> float:
        with busy_core.busy_loop():
            return ours("small-images", data, job, busy_core.binding_workers, image={"flip": True}, **settings)

    def peer() -> float:
        with busy_core.busy_loop():
            return in_gang(careful.small_images_on_own_core, job)

    with spark():
        data = sds.prepare(garment_files(folder / "idx", GARMENTS), folder / "data")
        sides = {"ours": bound, "baseline": peer, "equal shares": lambda: bound(exchange={"follow_pace": False})}
        yield Contest("images/s", sides, [("ours", "equal shares")], once=["equal shares"])


@contextlib.contextmanager
def table(folder: Path) -> Iterator[Contest]:
    """Our figure includes a validation and a checkpoint after each epoch. The peer has neither."""
    job = typical.Job(ROWS, batch_size=1024, warm_up=100, steps=1700)
    with spark() as session:
        frame = number_table(session, folder / "table", ROWS, careful.COLUMNS)
        sides = {
            "ours": lambda: ours(careful.perceptron, frame, job, features=frame.columns[:-1]),
            "baseline": lambda: in_gang(careful.table, job),
        }
        yield Contest("rows/s", sides, rounds=5)


@contextlib.contextmanager
def resnet50(folder: Path) -> Iterator[Contest]:
    source = photographs(folder / "photos", 400)
    job = typical.Job(str(source / "train"), batch_size=64, warm_up=1, steps=4)
    with spark():
        data = sds.prepare(source, folder / "data")
        sides = {
            "ours": lambda: ours("imagenet-1h", data, job),
            "baseline": lambda: in_gang(careful.resnet50, job),
        }
        if any(flag in Path("/proc/cpuinfo").read_text() for flag in ("avx512_bf16", "amx_bf16")):
            sides["ours in bfloat16"] = lambda: ours("imagenet-1h", data, job, precision="bfloat16")
        yield Contest("images/s", sides, [("ours in bfloat16", "ours")])


@contextlib.contextmanager
def scaling(folder: Path) -> Iterator[Contest]:
    """Both sides are our own training, with one core and 64 images a step for each process."""
    data = sds.prepare(garment_files(folder / "idx", GARMENTS), folder / "data")

    def gang(workers: int) -> float:
        launcher = LocalLauncher(workers, "cpu")
        launcher._resources = [replace(a, cores=1) for a in launcher._resources]
        config = resolve("small-images", {"batch_size": 64 * workers, "max_steps": 400, "device": "cpu"})
        with tempfile.TemporaryDirectory() as run:
            train(config, locate(data), locate(run), workers, lambda _: contextlib.nullcontext(launcher))
            return config.batch_size * steps_a_second(Path(run), _SMALL.warm_up)

    def independent() -> float:
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(gang, [1, 1]))

    yield Contest("images/s", {"ours": lambda: gang(2), "baseline": independent}, rounds=5)
