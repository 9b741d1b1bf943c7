"""ResNet-50 on one device, as a careful user of plain PyTorch trains it."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torchvision
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, RandomSampler
from torchvision.transforms import v2

from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.runs.messages import Send

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Job:
    folder: Path
    size: int
    batch_size: int
    micro_batch: int
    images: int  # that are timed, after a quarter as many that warm up


def batches(folder: Path, size: int, batch_size: int, processes: int, *, pinned: bool) -> Iterator[list[Tensor]]:
    """Yield random crops without end. They stay bytes, which are a quarter as much to move as floats."""
    transform = v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()])
    data = torchvision.datasets.ImageFolder(folder, transform, loader=_decoded)
    sampler = RandomSampler(data, replacement=True, num_samples=2**40)
    yield from DataLoader(
        data, batch_size, sampler=sampler, num_workers=processes, pin_memory=pinned, prefetch_factor=4
    )


def train(job: Job, placement: Placement, emit: Send) -> float:
    """Give the images a second. The loop uses channels_last, bfloat16 on a GPU, and a fused optimizer."""
    device = "cuda" if placement.cuda else "cpu"
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(1 if placement.cuda else placement.cores)
    loader = batches(job.folder, job.size, job.micro_batch, min(max(placement.cores - 1, 1), 16), pinned=placement.cuda)
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=1e-4, fused=True)
    mean, std = (255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (MEAN, STD))
    in_a_step = job.batch_size // job.micro_batch

    def take(count: int) -> float:
        for number, (images, labels) in enumerate(itertools.islice(loader, count), 1):
            images = images.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last)
            with torch.autocast(device, torch.bfloat16, enabled=placement.cuda):
                outputs = model((images - mean).div_(std))
                loss = functional.cross_entropy(outputs, labels.to(device, non_blocking=True)) / in_a_step
            loss.backward()
            if number % in_a_step == 0 or number == count:
                optimizer.step()
                optimizer.zero_grad()
        loss.item()
        return time.perf_counter()

    timed = job.images // job.micro_batch
    started = take(max(timed // 4, 1))
    return job.images / (take(timed) - started)


def _decoded(path: str) -> Tensor:
    image: Tensor = torchvision.io.decode_image(path, "RGB")
    return image
