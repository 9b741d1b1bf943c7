"""Small random models, which the engine and a plain torch loop both train. Workers import this."""

import copy
import random
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.dataset.loader import Loader
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.step import Stepper
from sparkdl_sync.engine.task import Loss, Step, Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.recipes.custom.modes import given_in_eval
from sparkdl_sync.schedule.shares import Deal
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.worker.entries import joined, tune_horovod
from tests.steps import as_set

WIDTH, MICRO, BATCH, STEPS, RATE = 4, 8, 32, 2, 0.1
# PowerSGD sends matrices this small whole, from its own thread.
WAYS = {
    "float32": {},
    "exact": {"exact": True},
    "float16": {"compression": "float16"},
    "powersgd": {"compression": "powersgd", "exact": True},
}


class Use(NamedTuple):
    block: int
    form: str  # plain, reentrant, nested or modern
    by_data: bool  # whether only some micro-batches have it


class RandomModel(nn.Module):
    """It draws its uses from four blocks, so some are shared and some unused."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Dropout(0.2)) for _ in range(4)
        )
        self.last = nn.Linear(WIDTH, WIDTH)
        for block in self.blocks:
            if draw.random() < 0.2:
                block.requires_grad_(False)
            elif draw.random() < 0.2:
                block[0].weight = draw.choice([self.first, self.last, *(each[0] for each in self.blocks)]).weight
            if draw.random() < 0.3:
                block.eval()
        # Half of the models have no reentrant checkpoint, so that their buckets do leave early.
        forms = ["plain", "modern"] if seed % 2 else ["plain", "modern", "reentrant", "reentrant", "nested"]
        self.uses = [Use(draw.randrange(4), draw.choice(forms), draw.random() < 0.25) for _ in range(7)]

    def forward(self, rows):
        hidden = self.first(rows)
        for index, use in enumerate(self.uses):
            if not use.by_data or rows[index, 0] > 0:
                hidden = hidden + self.applied(self.blocks[use.block], use.form, hidden)
        return self.last(hidden)

    def applied(self, block, form, hidden):
        if form == "nested":
            return checkpoint(lambda x: block(self.applied(block, "reentrant", x)), hidden, use_reentrant=True)
        return block(hidden) if form == "plain" else checkpoint(block, hidden, use_reentrant=form == "reentrant")


class SquaredError(Step):
    def __call__(self, model, batch):
        return Loss((model(batch.inputs) - batch.targets).square().mean(1).sum())


def sgd(model):
    """Momentum and decay would move a parameter that got zeros in place of no gradient."""
    return torch.optim.SGD(model.parameters(), lr=RATE, momentum=0.9, weight_decay=0.1)


def micro_batch(number):
    inputs, targets = torch.randn(2, MICRO, WIDTH, generator=torch.Generator().manual_seed(number))
    return Batch(inputs, targets, MICRO, seed=number)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def by_plain_torch(seed):
    """Give the trained parameters, and the mean squared norm of the first step's micro-batches' gradients."""
    model = RandomModel(seed)
    optimizer = sgd(model)

    def backward(model, number):
        batch = micro_batch(number)
        torch.manual_seed(batch.seed)
        (nn.functional.mse_loss(model(batch.inputs), batch.targets) * MICRO / BATCH).backward()

    squares = []
    for number in range(BATCH // MICRO):
        backward(alone := copy.deepcopy(model), number)
        squares.append(flat(p.grad * BATCH / MICRO for p in alone.parameters() if p.grad is not None).square().sum())
    for numbers in torch.arange(STEPS * BATCH // MICRO).view(STEPS, -1).tolist():
        optimizer.zero_grad()
        for number in numbers:
            backward(model, number)
        optimizer.step()
    return flat(model.parameters()), torch.stack(squares).mean().item()


def by_the_engine(seed, way, collective, shard="none", more=()):
    """Give what `by_plain_torch` does. The norm is None where a way of summing does not measure it."""
    settings = {"batch_size": BATCH, "micro_batch": MICRO, "lr.base": RATE, "noise_every": 1}
    config = resolve("custom", settings | {"exchange.bucket_mb": 150 / 2**20, "shard": shard} | WAYS[way] | dict(more))
    model = RandomModel(seed)
    kept = given_in_eval(model, is_lightning=False)
    task = Task(lambda: model.eval(), sgd, Loader(), SquaredError(), kept_in_eval=kept)
    processor = Processor(torch.device("cpu"), torch.float32, 1)
    worker = Worker(processor, collective)
    state = TrainState(config, task, processor, as_set(config, worker))
    stepper = Stepper(config, task, state, worker)
    geometry = Geometry.of(config, STEPS * BATCH)
    numbers = []
    for step in geometry.steps(0, STEPS):
        share = Deal.even(geometry.lanes, collective.size).share(step.micro_batches, collective.rank)
        numbers.append(stepper.take(step, share, map(micro_batch, share), RATE)[0].numbers.tolist())
    with state.shards.lending():
        weights = flat(state.model.parameters()).tolist()
    return weights, numbers[0][1] if config.can_measure_noise else None


def in_a_gang(argument, placement, send):
    backend, shared_memory, cases = argument
    torch.set_num_threads(1)
    tune_horovod()
    with joined(placement, backend, send, shared_memory=shared_memory) as collective:
        return type(collective).__name__, [by_the_engine(*case[:2], collective, *case[2:]) for case in cases]
