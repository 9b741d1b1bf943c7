"""Training as a careful user writes it: DDP, a fused optimizer, and data in memory that is handled by the batch.

Each function runs in the processes of `contest.in_gang`, and gives the samples a second of them all.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torchvision
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn import functional
from torchvision.transforms import v2

from benchmarks.speed.busy_core import bind
from benchmarks.speed.contest import garments
from benchmarks.speed.plain_loop import MEAN, STD
from benchmarks.speed.typical import Job
from sparkdl_sync.recipes.images.small_resnet import SmallResNet

Batches = Iterator[tuple[Tensor, Tensor]]
COLUMNS = 64


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(COLUMNS, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 2))


def small_images(job: Job) -> float:
    model = _ddp(SmallResNet(10, 28))
    return _speed(job, model, _sgd(model), _garments(job, 28))


def small_images_on_own_core(job: Job) -> float:
    bind(os.getpid(), dist.get_rank())
    return small_images(job)


def small_images_alone(job: Job) -> float:
    """Only the forward and the backward pass, on one batch. The processes do not wait for one another."""
    model: Any = SmallResNet(10, 28)
    model.to(memory_format=torch.channels_last)
    return _speed(job, model, None, itertools.repeat(next(_garments(job, 28))))


def resnet50(job: Job) -> float:
    model = _ddp(torchvision.models.resnet50(num_classes=5))
    return _speed(job, model, _sgd(model), _photographs(job))


def table(job: Job) -> float:
    rows = torch.randn(int(job.data), COLUMNS)
    labels = (rows[:, 0] > rows[:, 1]).long()
    model = _ddp(perceptron())
    optimizer = torch.optim.AdamW(model.parameters(), 0.003, fused=True)
    return _speed(job, model, optimizer, ((rows[some], labels[some]) for some in _shuffled(len(rows), job)))


def resnet18_with_powersgd(job: Job) -> float:
    """The hook must send its first two steps whole, so a job's warm-up has to be longer than that."""
    # With several buckets, the hook's exchanges overtake one another on Gloo.
    model = _ddp(torchvision.models.resnet18(num_classes=10), bucket_cap_mb=1000)
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return _speed(job, model, _sgd(model), _garments(job, 64))


def _ddp(model: Any, **options: Any) -> nn.parallel.DistributedDataParallel:
    model.to(memory_format=torch.channels_last)
    return nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, forward_sync_buffers=False, **options
    )


def _sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=1e-4, fused=True)


def _speed(job: Job, model: nn.Module, optimizer: torch.optim.Optimizer | None, batches: Batches) -> float:
    def take(steps: int) -> float:
        for inputs, labels in itertools.islice(batches, steps):
            (optimizer or model).zero_grad()
            functional.cross_entropy(model(inputs), labels).backward()
            if optimizer:
                optimizer.step()
        return time.perf_counter()

    started = take(job.warm_up)
    own = torch.tensor(job.batch_size * (job.steps - job.warm_up) / (take(job.steps - job.warm_up) - started))
    dist.all_reduce(own)
    return own.item() / dist.get_world_size()


def _shuffled(count: int, job: Job) -> Iterator[Tensor]:
    """Yield the numbers of this process's rows in each step."""
    for epoch in itertools.count():
        order = torch.randperm(count, generator=torch.Generator().manual_seed(epoch))
        for batch in order[: count // job.batch_size * job.batch_size].split(job.batch_size):
            yield batch.chunk(dist.get_world_size())[dist.get_rank()]


def _garments(job: Job, size: int) -> Batches:
    """All is normalised and padded beforehand. A whole batch gets one shift, and every other image is mirrored."""
    pixels, labels = map(torch.tensor, garments(int(job.data)))
    images = functional.pad(functional.interpolate(pixels[:, None] / 64 - 2, size), [1] * 4, value=-2)
    for some in _shuffled(len(images), job):
        top, left = torch.randint(3, (2,)).tolist()
        batch = images[some, :, top : top + size, left : left + size]
        batch[::2] = batch[::2].flip(3)
        yield batch.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last), labels[some].long()


def _photographs(job: Job) -> Batches:
    """The files' bytes are in memory, and torchvision's quickest transforms prepare them."""
    samples = torchvision.datasets.ImageFolder(job.data).samples
    files = [torchvision.io.read_file(path) for path, _ in samples]
    labels = torch.tensor([label for _, label in samples])
    crop = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
    for some in _shuffled(len(files), job):
        pixels = torch.stack([crop(torchvision.io.decode_image(files[number], "RGB")) for number in some])
        images = v2.functional.normalize(pixels / 255, MEAN, STD, inplace=True)
        yield images.contiguous(memory_format=torch.channels_last), labels[some]
