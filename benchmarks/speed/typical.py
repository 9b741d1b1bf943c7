"""Training as a typical user of PyTorch writes it: through a DataLoader, and with the default allocator."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import transforms

from benchmarks.speed.contest import garments
from benchmarks.speed.plain_loop import MEAN, STD
from sparkdl_sync.recipes.images.small_resnet import SmallResNet


def photo_transform() -> Any:
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize(MEAN, STD, inplace=True)])


class Garments(Dataset[tuple[Tensor, int]]):
    """Held in memory, as torchvision's FashionMNIST is."""

    def __init__(self, count: int) -> None:
        self._images, self._labels = garments(count)
        steps = [transforms.RandomCrop(28, padding=1), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        self._transform = transforms.Compose([*steps, transforms.Normalize([0.5], [0.25], inplace=True)])

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._transform(Image.fromarray(self._images[index])).expand(3, -1, -1), int(self._labels[index])


@dataclass(frozen=True)
class Job:
    """ResNet-50 on a folder, or the small model on so many garments."""

    data: str | int
    batch_size: int
    warm_up: int
    steps: int


def with_ddp(job: Job) -> float:
    dist.init_process_group("gloo")
    model = _model(job).to(memory_format=torch.channels_last)
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, forward_sync_buffers=False)
    speed = _train(job, model, _optimizer(model), dist.get_rank(), dist.get_world_size(), torch.channels_last)
    dist.destroy_process_group()
    return speed


def with_horovod(job: Job) -> float:
    """DistributedOptimizer fails on channels_last."""
    import horovod.torch as hvd

    model = _model(job)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(_optimizer(model), model.named_parameters())
    return _train(job, model, optimizer, hvd.rank(), hvd.size(), torch.contiguous_format)


def _model(job: Job) -> Any:
    return SmallResNet(10, 28) if isinstance(job.data, int) else torchvision.models.resnet50(num_classes=5)


def _optimizer(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=1e-4, fused=True)


def _train(job: Job, model: nn.Module, optimizer: Any, rank: int, size: int, layout: torch.memory_format) -> float:
    """Images a second, over all workers."""
    batches = _batches(job, rank, size, layout)

    def take(steps: int) -> float:
        for images, labels in itertools.islice(batches, steps):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        loss.item()
        return time.perf_counter()

    started = take(job.warm_up)
    return job.batch_size * (job.steps - job.warm_up) / (take(job.steps - job.warm_up) - started)


def _batches(job: Job, rank: int, size: int, layout: torch.memory_format) -> Iterator[tuple[Tensor, Tensor]]:
    data = (
        Garments(job.data)
        if isinstance(job.data, int)
        else torchvision.datasets.ImageFolder(job.data, photo_transform())
    )
    sampler: DistributedSampler[Any] = DistributedSampler(data, size, rank)
    loader = DataLoader(data, job.batch_size // size, sampler=sampler)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for images, labels in loader:
            yield images.to(memory_format=layout), labels
