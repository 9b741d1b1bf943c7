"""Takes training steps in the test's own process, on made-up images."""

import dataclasses

import torch

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.comm.collective import Alone
from sparkdl_sync.engine.sharding.choice import chosen_shards, footprint_of
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.step import Stepper
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.schedule.footprint import Memory
from sparkdl_sync.schedule.shares import Deal
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.tasks.spec import TaskSpec
from tests.recipes.tasks import build_task

SMALL = {"image.size": 8, "batch_size": 8, "micro_batch": 4, "exchange.bucket_mb": 0.02, "noise_every": 2}


class Noting(Alone):
    """One worker, which notes the name of each sum that it starts."""

    def __init__(self, log):
        self.log = log

    def start_sum(self, tensor, name):
        self.log.append(name)
        return super().start_sum(tensor, name)


def as_set(config, worker):
    """Shard as the settings say, on a worker that has room for anything."""
    return lambda model: chosen_shards(footprint_of(model, config), Memory(2**20, is_gpu=False), worker)


class Steps:
    """An epoch has 22 samples, so by default its third step ends on a short micro-batch."""

    def __init__(self, processor, settings=None, recipe="small-images", task=build_task, growth=(), collective=None):
        self.config = config = resolve(recipe, SMALL | (settings or {}))
        self.device, self.notices, self.log = processor.device, [], []
        self.geometry = Geometry.of(config, 22).grown(growth)
        task = task(config, TaskSpec.for_images("abc"), processor.device)
        task = dataclasses.replace(task, micro_batches_in_a_pass=1)  # as on a GPU
        self.collective = collective or Noting(self.log)
        worker = Worker(processor, self.collective, send=lambda notice: self.notices.append(notice.text))
        shards_for = (
            None if config.shard == "auto" else as_set(config, dataclasses.replace(worker, send=lambda _: None))
        )
        self.state = TrainState(config, task, processor, shards_for)
        self.stepper = Stepper(config, task, self.state, worker)

    def take(self, count, rate=0.05):
        """Give each step's loss and, where they were measured, its squared norms."""
        numbers = []
        done = self.state.progress.step
        for step in self.geometry.steps(done, done + count):
            share = Deal.even(self.geometry.lanes, self.collective.size).share(step.micro_batches, self.collective.rank)
            batches = [self.batch(step.epoch, number) for number in share]
            numbers.append(self.stepper.take(step, share, iter(batches), rate)[0].numbers)
        return numbers

    def batch(self, epoch, number):
        seed, micro, side = 100 * epoch + number, self.config.micro_batch, self.config.image.size
        size, generator = min(micro, 22 - number * micro), torch.Generator().manual_seed(seed)
        images = torch.randint(256, (size, side, side, 3), generator=generator, dtype=torch.uint8)
        labels = torch.randint(3, (size,), generator=generator)
        return Batch(images, labels, size, seed).map(lambda tensor: tensor.to(self.device, non_blocking=True))


def with_layer(layer):
    """The task of the built-in model, with one more layer after it."""

    def build(*arguments):
        task = build_task(*arguments)
        return dataclasses.replace(task, make_model=lambda: torch.nn.Sequential(task.make_model(), layer))

    return build


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
