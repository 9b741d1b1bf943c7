"""Whole steps on the meta device, which has shapes and no values, and is not the CPU."""

import collections
import contextlib
import functools

import pytest
import torch
from torch import nn

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.engine.buffers import RunningBuffers
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec
from tests.engine.simulated_gpu.pretend import Watching, tensors_in
from tests.recipes.tasks import build_task
from tests.steps import Steps

META = Processor(torch.device("meta"), torch.float32, 1)
CPU = Processor(torch.device("cpu"), torch.float32, 1)
# Kernels in a step of two micro-batches, beyond their plain forward and backward passes. One scales each of
# ResNet-50's 54 matrices. Any loop over its 161 parameters would break the budget.
BUDGET = 200


def launches(work):
    """Count kernels by name. CUDA fuses a foreach operation only if its lists agree in shape and layout."""
    counts = collections.Counter()

    def see(operation, args, kwargs, result):
        lists = [argument for argument in args if isinstance(argument, (list, tuple)) and tensors_in(argument)]
        layouts = {tuple((t.shape, t.stride()) for t in tensors) for tensors in lists}
        counts[operation.name()] += len(lists[0]) if "foreach" in operation.name() and len(layouts) > 1 else 1

    with Watching(see):
        work()
    return counts


@pytest.mark.parametrize("optimizer", ["lars", "lamb"])
def test_a_step_of_resnet50_with_the_noise_scale_adds_few_kernels_to_its_passes(optimizer, monkeypatch):
    """A value cannot be read on this device, so the step also never makes the host wait."""
    settings = {"optimizer.name": optimizer, "image.size": 64, "noise_every": 1, "exchange.bucket_mb": 25}
    with monkeypatch.context() as patch, torch.device("meta"):
        patch.setattr(torch.Tensor, "all", lambda _: True)  # Whether a buffer is finite is asked once, at the start.
        steps = Steps(META, settings, "imagenet-short")
    monkeypatch.setattr(Processor, "autocast", contextlib.nullcontext)  # This device has none.
    steps.take(1)
    batches = [steps.batch(0, number) for number in (2, 3)]
    step = steps.geometry.step(2)
    ours = launches(lambda: steps.stepper.take(step, step.micro_batches, iter(batches), 0.1))
    images, labels = torch.empty(4, 3, 64, 64, device="meta"), batches[0].targets
    plain = launches(lambda: nn.functional.cross_entropy(steps.state.model(images), labels).backward())
    assert ours.total() - 2 * plain.total() <= BUDGET, ours - plain - plain


@pytest.mark.parametrize("shard", ["optimizer", "all"])
def test_a_sharded_step_keeps_its_state_on_the_device_and_makes_the_host_wait_once(shard, monkeypatch):
    """It reads whether a checkpoint is asked for. Reading any other value fails on this device."""
    settings = {"shard": shard, "optimizer.name": "lamb", "clip_norm": 1, "ema": 0.9, "noise_every": 1}
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "all", lambda _: True)
        steps = Steps(META, settings)
    monkeypatch.setattr(Processor, "autocast", contextlib.nullcontext)
    waits = []
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "__bool__", lambda tensor: bool(waits.append(tensor.device.type)))
        steps.take(2)
    assert waits == ["meta"] * 2
    saved = steps.state.save().tensors
    assert sum(name.endswith("exp_avg") for name in saved) == len(list(steps.state.model.parameters()))
    assert {tensor.device.type for tensor in saved.values()} == {"meta"}


@pytest.mark.parametrize(
    "optimizer",
    [torch.optim.Adafactor, torch.optim.AdamW, torch.optim.NAdam, functools.partial(torch.optim.Adam, fused=True)],
    ids=["Adafactor", "AdamW", "NAdam", "fused Adam"],
)
def test_a_resume_puts_optimizer_state_where_torch_itself_does(optimizer):
    model = nn.Linear(3, 2)
    model.scalar = nn.Parameter(torch.ones(()))
    config, subject = resolve("custom", {}), TaskSpec.for_images("ab", own=OwnParts(model, optimizer=optimizer))
    trained, ours, theirs = (TrainState(config, build_task(config, subject, p.device), p) for p in (CPU, META, META))
    (trained.model(torch.ones(3)).sum() * trained.model.scalar).backward()
    trained.optimizer.step()
    with pytest.warns(UserWarning, match="meta"):
        ours.restore(*trained.save())
    theirs.optimizer.load_state_dict(trained.optimizer.state_dict())

    def devices(state):
        kept = state.optimizer.state
        return [{key: value.device.type for key, value in kept[p].items()} for p in state.model.parameters()]

    assert devices(ours) == devices(theirs)
    assert "meta" in devices(ours)[0].values()


def test_running_statistics_of_an_odd_size_start_at_aligned_addresses():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(7))
    RunningBuffers(model, CPU.device, {}, is_static=True)
    assert [buffer.data_ptr() % 64 for buffer in model.buffers()] == [0] * 6
    assert (model[1].running_var.tolist(), model[1].running_mean.tolist()) == ([1] * 7, [0] * 7)
