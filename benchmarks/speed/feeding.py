"""The CPU time that the training process spends, in all its threads, on each photograph that it is fed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.speed import plain_loop
from benchmarks.speed.contest import Contest, in_worker
from benchmarks.speed.made_up_photos import write_photographs
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.engine import device
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.engine.feed import Feed
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.runs.messages import Send
from sparkdl_sync.schedule.order import EpochOrder
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.spec import TaskSpec

IMAGES = 3200
BATCH = 32
_WARM_UP = 64
_TIMED = 160


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    photos, dataset = write_photographs(folder, IMAGES, 10)
    sides = {
        "ours": functools.partial(in_worker, ours, (dataset, True)),
        "baseline": functools.partial(in_worker, data_loader, photos),
        "threads": functools.partial(in_worker, ours, (dataset, False)),
    }
    yield Contest("microseconds an image", sides, [("ours", "threads")], rounds=5)


def ours(job: tuple[Path, bool], placement: Placement, emit: Send) -> float:
    dataset = locate(job[0])
    in_processes = job[1]
    loader = {"processes": placement.cores if in_processes else 0, "threads": placement.cores}
    config = resolve("imagenet-1h", {"batch_size": BATCH, "loader": loader, "exact": True})  # One thread a kernel.
    processor = device.claim(config, placement)
    manifest = read_manifest(dataset)
    task = recipe_of(config).task(config, TaskSpec.of(manifest), processor.device)
    feed = Feed(dataset, manifest, "train", task.loader, config, processor, training=True)
    geometry = Geometry.of(config, IMAGES)
    orders = (EpochOrder(geometry, feed.split.group_rows, 0, epoch, whole=False) for epoch in itertools.count())
    batches = feed.batches(order.micro_batch(j) for order in orders for j in range(geometry.micro_batches))
    return _microseconds((batch.inputs, batch.targets) for batch in batches)


def data_loader(photos: Path, placement: Placement, emit: Send) -> float:
    return _microseconds(plain_loop.batches(photos, 224, BATCH, placement.cores, pinned=False))


def _microseconds(batches: Iterator[Sequence[Any]]) -> float:
    def take(count: int) -> int:
        return sum(len(batch[0]) for batch in itertools.islice(batches, count))

    take(_WARM_UP)
    started = time.process_time()
    images = take(_TIMED)
    return 1e6 * (time.process_time() - started) / images
