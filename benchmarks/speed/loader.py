"""Images a second on one core, from the original JPEG bytes to normalised batches of random 224-pixel crops."""

from __future__ import annotations

import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import sparkdl_sync as sds
from benchmarks.speed import peers
from benchmarks.speed.contest import Contest, flowers
from benchmarks.speed.plain_loop import MEAN, STD
from deploy.environments import other_python
from sparkdl_sync.cluster.launch.supervisor import KEEP_MEMORY
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.data.dataset.manifest import read_manifest
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.feed import Feed
from sparkdl_sync.schedule.order import EpochOrder
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.build import build_task
from sparkdl_sync.tasks.spec import TaskSpec

EPOCHS = 4
BATCH = 32


def ours(dataset: str) -> Iterator[torch.Tensor]:
    config = resolve("imagenet-1h", {"batch_size": BATCH})
    manifest = read_manifest(locate(dataset))
    processor = Processor(torch.device("cpu"), torch.float32, 1)
    split = manifest.splits["train"]
    task = build_task(config, TaskSpec.of(manifest), processor.device)
    geometry = Geometry.of(config, split.rows)
    orders = (EpochOrder(geometry, split.group_rows, 0, epoch, whole=True) for epoch in range(EPOCHS))
    feed = Feed(locate(dataset), manifest, "train", task, config, processor, training=True)
    for batch in feed.batches(order.micro_batch(j) for order in orders for j in range(geometry.micro_batches)):
        yield task.finish(batch, training=True).inputs


def _epochs(data: Any) -> Iterator[torch.Tensor]:
    for images, _ in itertools.chain(*[DataLoader(data, BATCH, shuffle=True)] * EPOCHS):
        yield images


def image_folder(_: str) -> Iterator[torch.Tensor]:
    return _epochs(torchvision.datasets.ImageFolder(flowers() / "train", peers.photo_transform()))


def torchvision_v2(_: str) -> Iterator[torch.Tensor]:
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize(MEAN, STD, inplace=True)])
    folder = flowers() / "train"
    return _epochs(
        torchvision.datasets.ImageFolder(folder, transform, loader=lambda p: torchvision.io.decode_image(p, "RGB"))
    )


def petastorm(dataset: str) -> Iterator[torch.Tensor]:
    from petastorm import make_reader

    transform = peers.photo_transform()
    url = f"file://{dataset}/train"
    with make_reader(url, ["image", "label"], reader_pool_type="dummy", num_epochs=EPOCHS) as reader:
        while rows := list(itertools.islice(reader, BATCH)):
            yield torch.stack([transform(Image.fromarray(row.image)) for row in rows])


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    dataset = sds.prepare(flowers(), folder / "data").path

    def side(loader: Callable[[str], Iterable[torch.Tensor]], python: str | Path = sys.executable) -> float:
        variables = os.environ | (KEEP_MEMORY if loader is ours else {})  # As a worker is started.
        return float(subprocess.check_output([python, "-m", __name__, loader.__name__, dataset], env=variables))

    sides = {
        "ours": lambda: side(ours),
        "baseline": lambda: side(image_folder),
        "torchvision v2": lambda: side(torchvision_v2),
        "Petastorm": lambda: side(petastorm, other_python("petastorm")),
    }
    yield Contest("images/s", sides, [("ours", "torchvision v2"), ("ours", "Petastorm")], rounds=5)


def main() -> None:
    """Each side has a process to itself. Its first pass loads libraries and warms the disk's cache."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    loader = globals()[sys.argv[1]]
    dataset = sys.argv[2]
    next(loader(dataset))
    started = time.perf_counter()
    images = sum(len(batch) for batch in loader(dataset) if batch.shape[1:] == (3, 224, 224))
    print(images / (time.perf_counter() - started))


if __name__ == "__main__":
    main()
