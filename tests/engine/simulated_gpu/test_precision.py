"""What is computed in which type, under CUDA's real autocast on fake tensors, and with CUDA's arithmetic."""

import functools
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.schema import Schema, names_of
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.engine import device
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.comm.compression import PowerSgd
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec
from tests.recipes.tasks import build_task
from tests.steps import Applying

PAIR = NumberColumn(**names_of("features", "features", 0), type="float32", shape=(2,))
TABLE = Schema.of_images("01").changed(layout="joined", features=(PAIR,))


@pytest.fixture
def set_up(monkeypatch):
    """Set this process up for a GPU of some compute capability, and undo that afterwards."""

    def set_up(recipe, capability, **settings):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        config = resolve(recipe, settings)
        return device.set_up(config, 4, cuda=True, keeps_float32=recipe_of(config).keeps_float32)

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch, "set_num_threads", mock.Mock())
    monkeypatch.setattr(torch, "set_deterministic_debug_mode", mock.Mock())
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    return set_up


@pytest.mark.parametrize(("capability", "mixed"), [((7, 5), torch.float16), ((9, 0), torch.bfloat16)])
def test_only_built_in_models_get_mixed_precision_unasked_and_float32_is_never_tf32(set_up, capability, mixed):
    assert set_up("imagenet-1h", capability).precision == mixed
    assert set_up("custom", capability, precision="bfloat16").precision == torch.bfloat16
    year_and_price = torch.tensor([2019, 250_300])
    assert year_and_price.to(set_up("custom", capability).precision).tolist() == [2019, 250_300]
    assert not torch.backends.cudnn.allow_tf32


def test_an_exact_run_has_the_compiler_choose_no_kernel_by_timing(set_up):
    set_up("imagenet-1h", (9, 0), exact=True, compile=True)
    script = "from torch._inductor import config; print(config.deterministic)"
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ, text=True).split() == ["True"]


@pytest.fixture
def fake_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr("torch._subclasses.fake_tensor.init_gpu_context", lambda *_: None)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        yield device.Processor(torch.device("cuda:0"), torch.bfloat16, 1)


def table_task(processor, **parts):
    weights = torch.ones(2, 1, device=processor.device)
    model = Applying(lambda x: torch.mm(x, weights).sigmoid())
    spec = TaskSpec(
        TABLE, Outputs(kind="binary", form="probabilities", classes=("0", "1")), own=OwnParts(model, **parts)
    )
    return build_task(resolve("custom", {}), spec, processor.device), model


@pytest.mark.parametrize("loss", [nn.BCELoss(), nn.functional.binary_cross_entropy])
def test_bce_on_probabilities_trains_and_validates_in_mixed_precision(fake_gpu, loss):
    seen = []
    task, model = table_task(fake_gpu, loss=loss, metrics={"own": lambda *pair: seen.extend(pair) or loss(*pair)})
    model.register_forward_hook(lambda _, inputs, outputs: seen.append(outputs))
    batch = Batch(
        torch.ones(4, 2, device=fake_gpu.device), torch.ones(4, dtype=torch.int64, device=fake_gpu.device), 4, 0
    )
    with fake_gpu.autocast():
        assert task.loss(model, batch).total.dtype == torch.float32
        task.metrics.summarise(task.measure(model, batch).kept)
    assert [(t.device.type, t.dtype) for t in seen] == 2 * [("cuda", torch.bfloat16)] + 2 * [("cpu", torch.float32)]


def step_task(processor, step):
    spec = TaskSpec(TABLE, Outputs(), own=OwnParts(nn.Identity(), step=step))
    return build_task(resolve("custom", {}), spec, processor.device)


def four_rows(processor):
    return torch.ones(4, 2, device=processor.device), torch.ones(4, dtype=torch.int64, device=processor.device)


@pytest.mark.parametrize("loss", [nn.BCELoss(), nn.functional.binary_cross_entropy])
def test_a_step_may_use_bce_on_probabilities_in_mixed_precision(fake_gpu, loss):
    def step(model, batch):
        probabilities = model(batch["features"])
        assert probabilities.dtype == torch.bfloat16
        return loss(probabilities, batch["label"].view(-1, 1).float())

    task, (_, model) = step_task(fake_gpu, step), table_task(fake_gpu)
    inputs, labels = four_rows(fake_gpu)
    batch = Batch(inputs, labels, 4, 0)
    with fake_gpu.autocast():
        assert task.loss(model, batch).total.dtype == task.measure(model, batch).means["loss"][0].dtype == torch.float32


WEIGHT = torch.tensor([2.0])


def weighted_by_a_global(outputs, targets):
    return nn.functional.binary_cross_entropy(outputs, targets, WEIGHT)


class WeightedByAnAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = {"all": torch.tensor([2.0])}

    def forward(self, outputs, targets):
        return nn.functional.binary_cross_entropy(outputs, targets, self.weights["all"])


@pytest.mark.parametrize(
    "loss",
    [
        functools.partial(nn.functional.binary_cross_entropy, weight=WEIGHT),
        lambda outputs, targets, weight=WEIGHT: (outputs * weight).mean(),
        weighted_by_a_global,
        WeightedByAnAttribute(),
        WeightedByAnAttribute().forward,
        nn.BCELoss(WEIGHT),
    ],
    ids=["partial", "default", "global", "attribute", "method", "buffer"],
)
def test_the_tensors_that_a_loss_holds_follow_it_to_the_gpu_and_the_users_own_stay(fake_gpu, loss):
    task, model = table_task(fake_gpu, loss=loss)
    assert task.loss(model, Batch(*four_rows(fake_gpu), 4, 0)).total.is_cuda
    assert loss(torch.full((4, 1), 0.5), torch.ones(4, 1)).is_cpu


TEACHER = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1)).eval()


def test_a_steps_teacher_follows_it_to_the_gpu(fake_gpu):
    teacher = TEACHER
    task = step_task(fake_gpu, lambda model, batch: (model(batch["features"]) - teacher(batch["features"])).square())
    inputs, labels = four_rows(fake_gpu)
    assert task.loss(table_task(fake_gpu)[1], Batch(inputs, labels, 4, 0)).total.is_cuda
    assert teacher[0].weight.is_cpu


def test_a_tables_transform_may_hold_tensors_on_the_cpu():
    mean = torch.tensor([1.0, 2.0])
    task, model = table_task(device.Processor(torch.device("meta"), torch.float32, 1), transform=lambda x: x - mean)
    rows = {"features": pa.array([[3, 4]] * 2, pa.list_(pa.float32())), "label": pa.array([1, 1])}
    inputs = task.loader.inputs.loader(2, training=True)(MicroBatch(0, 0, 0, np.arange(2), ()), rows)
    on_device = Batch(inputs, task.loader.targets.collate(rows), 2, 0).map(lambda tensor: tensor.to("meta"))
    outputs = model(task.finish(on_device, training=True).inputs)
    assert (outputs.device.type, outputs.shape) == ("meta", (2, 1))


class CudaDivision(TorchDispatchMode):
    """CUDA divides by a number by multiplying with its reciprocal (BinaryDivTrueKernel.cu)."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.div_.Tensor and not isinstance(args[1], torch.Tensor):
            return args[0].mul_(1 / args[1])
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("workers", [49, 75, 256])
def test_the_workers_shares_of_what_exact_powersgd_sent_add_up_to_it(workers):
    sent = torch.arange(-500.0, 500, dtype=torch.float64)
    error = torch.zeros_like(sent)
    with CudaDivision():
        for rank in range(workers):
            compressor = PowerSgd(SimpleNamespace(rank=rank, size=workers), {}, 1, 0, exact=True)
            compressor._feed_back(error, sent * 2.0**28)
    assert torch.equal(-error, sent)
