"""What measuring the gradient noise scale costs a step.

A percent hides in the variation between runs, so one run measures on every other step, and neighbours are compared.
"""

from __future__ import annotations

import itertools
import json
import os
import statistics
import sys
import time
from typing import Any

import torch

from sparkdl_sync.cluster.launch.supervisor import KEEP_MEMORY
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.journal import Journal
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.step import Stepper
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.tasks.spec import TaskSpec

# A recipe, the size of its images, its classes, and pairs of steps.
CASES = [("small-images", 28, 10, 400), ("imagenet-1h", 224, 1000, 8)]


def compare(recipe: str, size: int, classes: int, pairs: int) -> dict[str, Any]:
    """Steps have two micro-batches and no loading, which makes the cost the largest part that it can be."""
    config = resolve(recipe, {"batch_size": 64, "image.size": size, "noise_every": 2})
    processor = Processor(torch.device("cpu"), torch.float32, 1)
    task = recipe_of(config).task(config, TaskSpec.for_images(range(classes)), processor.device)
    state = TrainState(config, task, processor)
    geometry = Geometry.of(config, 10**6)
    stepper = Stepper(config, task, state, Worker(processor))
    journal = Journal(state.progress, geometry.samples, config.micro_batch, lambda _: None)
    images = torch.randint(256, (config.micro_batch, size, size, 3), dtype=torch.uint8)
    batches = itertools.repeat(Batch(images, torch.randint(classes, (config.micro_batch,)), config.micro_batch, 0))
    seconds = []
    for step in geometry.steps(0, 2 + 2 * pairs):
        started = time.perf_counter()
        journal.add(stepper.take(step, step.micro_batches, batches, 1e-3))
        seconds.append(time.perf_counter() - started)
    journal.flush()
    assert state.progress.noise.count == pairs + 1
    ratios = [measuring / plain for plain, measuring in zip(seconds[2::2], seconds[3::2], strict=True)]
    low, ratio, high = statistics.quantiles(ratios)
    return {"model": config.model, "pairs": pairs, "ratio": ratio, "quartiles": [low, high]}


def main() -> None:
    if not KEEP_MEMORY.keys() <= os.environ.keys():  # A worker's allocator is set as it starts.
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_MEMORY)
    torch.set_num_threads(1)
    for case in CASES:
        print(json.dumps(compare(*case)), flush=True)


if __name__ == "__main__":
    main()
