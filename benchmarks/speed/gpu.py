"""Images a second for `imagenet-1h` on one GPU. It needs neither Spark nor any data of its own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed import plain_loop
from benchmarks.speed.contest import Contest, in_worker, steps_a_second
from benchmarks.speed.made_up_photos import write_photographs
from deploy.sparkless import train_locally
from sparkdl_sync.cluster.launch import hardware
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.engine import device
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.step import Stepper
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.runs.messages import Send
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.spec import TaskSpec

RECIPE = "imagenet-1h"


@dataclass(frozen=True)
class Size:
    """Every side times `timed_steps` steps of `batch_size`, or as many images in smaller steps."""

    device: str
    batch_size: int
    pixels: int
    classes: int
    timed_steps: int

    @property
    def timed_images(self) -> int:
        return self.timed_steps * self.batch_size

    @property
    def settings(self) -> dict[str, Any]:
        return {"device": self.device, "batch_size": self.batch_size, "image.size": self.pixels}


@contextlib.contextmanager
def on_gpu(folder: Path) -> Iterator[Contest]:
    """Run with the recipe's own settings."""
    if not hardware.host_gpus():
        raise SystemExit("This benchmark needs an NVIDIA GPU, and nvidia-smi shows none.")
    recipe = resolve(RECIPE, {})
    yield _contest(folder, Size("cuda", recipe.batch_size, recipe.image.shape[0], 1000, timed_steps=2))


@contextlib.contextmanager
def rehearsal(folder: Path) -> Iterator[Contest]:
    """Run the same code on a CPU, at a size that it can finish. The figures say nothing of a GPU."""
    yield _contest(folder, Size("cpu", 64, 64, 10, timed_steps=2))


def _contest(folder: Path, size: Size) -> Contest:
    # One epoch: a step that warms up, and then those that are timed. So no validation falls among them.
    photos, dataset = write_photographs(folder, size.batch_size + size.timed_images, size.classes)
    micro = resolve(RECIPE, {}).micro_batch
    details: dict[str, Any] = {"settings": size.settings | {"micro_batch": micro}}

    def ours(name: str, **settings: Any) -> float:
        settings = size.settings | {"epochs": 1, "checkpoint.every_seconds": 3600} | settings
        if size.device == "cpu":
            settings.setdefault("loader.processes", 1)
        with tempfile.TemporaryDirectory() as run:
            train_locally(dataset, run, 1, RECIPE, **settings)
            times = [event for event in read_events(locate(run) / "events.jsonl") if event["kind"] == "times"]
            details[f"seconds of {name}, with the warm-up"] = times[-1]["workers"][0]
            warm_up = size.batch_size // settings["batch_size"]
            return float(settings["batch_size"] * steps_a_second(Path(run), warm_up))

    def plain(**changes: int) -> float:
        job = plain_loop.Job(photos, size.pixels, size.batch_size, micro, size.timed_images)
        return in_worker(plain_loop.train, replace(job, **changes), size.device)  # type: ignore[arg-type]

    large = min(256, size.batch_size)
    variants: dict[str, dict[str, Any]] = {
        # This is the share of each of the paper's 256 GPUs.
        "ours, one micro-batch a step": {"batch_size": micro},
        "ours, no graph": {"cuda_graph": False},
        "ours, decoding in threads": {"loader.processes": 0},
        "ours, decoding on the device": {"image.decoder": "device"},
    }
    sides: dict[str, Callable[[], float]] = {
        "ours": functools.partial(ours, "ours"),
        "baseline": plain,
        "synthetic": functools.partial(in_worker, synthetic, size, size.device),
        "plain, one micro-batch a step": functools.partial(plain, batch_size=micro),
        # Its batch norm sees more images, so it is another recipe.
        "plain, large micro-batch": functools.partial(plain, micro_batch=large),
        **{name: functools.partial(ours, name, **settings) for name, settings in variants.items()},
    }
    pairs = [
        ("ours", "synthetic"),
        ("ours, one micro-batch a step", "plain, one micro-batch a step"),
        *(("ours", other) for other in ["plain, large micro-batch", *list(variants)[1:]]),
    ]
    return Contest("images/s", sides, pairs, once=list(sides)[3:], details=details)


def synthetic(size: Size, placement: Placement, emit: Send) -> float:
    """Take our own steps on one batch that is on the device already. No loader can beat this."""
    config = resolve(RECIPE, size.settings)
    processor = device.claim(config, placement)
    task = recipe_of(config).task(config, TaskSpec.for_images(range(size.classes)), processor.device)
    stepper = Stepper(config, task, TrainState(config, task, processor), Worker(processor))
    images = torch.randint(256, (config.micro_batch, size.pixels, size.pixels, 3), dtype=torch.uint8)
    labels = torch.randint(size.classes, (config.micro_batch,))
    batches = itertools.repeat(Batch(images.to(processor.device), labels.to(processor.device), len(labels), 0))
    ends = []
    for step in Geometry.of(config, size.batch_size + size.timed_images).steps(0, 1 + size.timed_steps):
        (outcome,) = stepper.take(step, step.micro_batches, batches, 0.01)
        outcome.numbers.tolist()  # This waits for the GPU.
        ends.append(time.perf_counter())
    return size.timed_images / (ends[-1] - ends[0])
