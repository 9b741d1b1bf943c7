"""Images a second on one core, from the original JPEG bytes to normalised batches of random 224-pixel crops."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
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
from torch.utils.dlpack import from_dlpack
from torchvision.transforms import v2

import sparkdl_sync as sds
from benchmarks.speed import typical
from benchmarks.speed.contest import Contest, flowers
from benchmarks.speed.plain_loop import MEAN, STD
from deploy.environments import other_python
from sparkdl_sync.cluster.launch.supervisor import KEEP_MEMORY
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.feed import Feed
from sparkdl_sync.images.augment import CROP_DRAWS, random_box
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.schedule.order import EpochOrder
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.spec import TaskSpec

EPOCHS = 6
BATCH = 32


def ours(dataset: str) -> Iterator[torch.Tensor]:
    config = resolve("imagenet-1h", {"batch_size": BATCH})
    manifest = read_manifest(locate(dataset))
    processor = Processor(torch.device("cpu"), torch.float32, 1)
    split = manifest.splits["train"]
    task = recipe_of(config).task(config, TaskSpec.of(manifest), processor.device)
    geometry = Geometry.of(config, split.rows)
    orders = (EpochOrder(geometry, split.group_rows, 0, epoch, whole=True) for epoch in range(EPOCHS))
    feed = Feed(locate(dataset), manifest, "train", task.loader, config, processor, training=True)
    for batch in feed.batches(order.micro_batch(j) for order in orders for j in range(geometry.micro_batches)):
        yield task.finish(batch, training=True).inputs


def _epochs(data: Any) -> Iterator[torch.Tensor]:
    for images, _ in itertools.chain(*[DataLoader(data, BATCH, shuffle=True)] * EPOCHS):
        yield images


def image_folder(_: str) -> Iterator[torch.Tensor]:
    return _epochs(torchvision.datasets.ImageFolder(flowers() / "train", typical.photo_transform()))


def torchvision_v2(_: str) -> Iterator[torch.Tensor]:
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize(MEAN, STD, inplace=True)])
    folder = flowers() / "train"
    return _epochs(
        torchvision.datasets.ImageFolder(folder, transform, loader=lambda p: torchvision.io.decode_image(p, "RGB"))
    )


def petastorm(dataset: str) -> Iterator[torch.Tensor]:
    from petastorm import make_reader

    transform = typical.photo_transform()
    url = f"file://{dataset}/train"
    with make_reader(url, ["image", "label"], reader_pool_type="dummy", num_epochs=EPOCHS) as reader:
        while rows := list(itertools.islice(reader, BATCH)):
            yield torch.stack([transform(Image.fromarray(row.image)) for row in rows])


def dali(_: str) -> Iterator[torch.Tensor]:
    """Its decoder makes only the crop's pixels."""
    from nvidia.dali import fn, pipeline_def

    def graph() -> Any:
        files, _ = fn.readers.file(file_root=str(flowers() / "train"), random_shuffle=True, initial_fill=BATCH)
        crops = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1.0])
        scale = {"mean": [255 * x for x in MEAN], "std": [255 * x for x in STD]}
        return fn.crop_mirror_normalize(fn.resize(crops, size=[224, 224]), mirror=fn.random.coin_flip(), **scale)

    pipeline = pipeline_def(graph)(batch_size=BATCH, num_threads=1, device_id=None)
    for _step in range(EPOCHS * len(_files()) // BATCH):
        yield from_dlpack(pipeline.run()[0].as_tensor())


def spdl(_: str) -> Iterator[torch.Tensor]:
    """FFmpeg decodes, crops, scales and flips. The crops are drawn by our own rule, from sizes read beforehand."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    sizes = {file: Image.open(file).size for file in _files()}
    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))

    def decode(file: Path) -> Any:
        top, left, height, width = random_box(*sizes[file][::-1], [random.random() for _ in range(CROP_DRAWS)])
        flip = "hflip," if random.random() < 0.5 else ""
        filters = f"crop={width}:{height}:{left}:{top},scale=224:224:flags=bilinear,{flip}format=rgb24"
        return spdl.io.decode_packets(spdl.io.demux_image(str(file)), filter_desc=filters)

    def collate(frames: list[Any]) -> torch.Tensor:
        pixels: torch.Tensor = spdl.io.to_torch(spdl.io.convert_frames(frames))
        return pixels.permute(0, 3, 1, 2).contiguous().float().sub_(mean).div_(std)

    stages = PipelineBuilder().add_source(list(sizes) * EPOCHS).pipe(decode).aggregate(BATCH).pipe(collate)
    pipeline = stages.add_sink(2).build(num_threads=1)
    with pipeline.auto_stop():
        yield from pipeline


def _files() -> list[Path]:
    return sorted((flowers() / "train").glob("*/*.jpg"))


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    dataset = sds.prepare(flowers(), folder / "data").path

    def side(loader: Callable[[str], Iterable[torch.Tensor]], python: str | Path = sys.executable) -> float:
        variables = os.environ | KEEP_MEMORY  # As a worker is started.
        return float(subprocess.check_output([python, "-m", __name__, loader.__name__, dataset], env=variables))

    peers = {
        "Pillow": lambda: side(image_folder),
        "torchvision v2": lambda: side(torchvision_v2),
        "DALI": lambda: side(dali, other_python("loaders")),
        "SPDL": lambda: side(spdl, other_python("loaders")),
        "Petastorm": lambda: side(petastorm, other_python("petastorm")),
    }
    sides = {"ours": lambda: side(ours)} | peers
    pairs = [("ours", peer) for peer in peers]
    yield Contest("images/s", sides, pairs, rounds=5, once=["Pillow", "Petastorm"], peers=list(peers))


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
