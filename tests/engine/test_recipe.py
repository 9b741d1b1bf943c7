import runpy
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.step import Stepper
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.tasks.spec import TaskSpec
from tests.recipes.tasks import build_task

CPU = Processor(torch.device("cpu"), torch.float32, 1)


def test_imagenet_1h_is_set_up_as_in_the_paper():
    config = resolve("imagenet-1h", {})
    state = TrainState(config, build_task(config, TaskSpec.for_images([str(i) for i in range(1000)]), CPU.device), CPU)
    sizes = {g["weight_decay"]: sum(p.numel() for p in g["params"]) for g in state.optimizer.param_groups}
    assert sizes == {0.0: 53_120, 1e-4: 25_557_032 - 53_120}
    assert all(g["nesterov"] and g["momentum"] == 0.9 for g in state.optimizer.param_groups)
    zeroed = [n for n, m in state.model.named_modules() if isinstance(m, nn.BatchNorm2d) and not m.weight.any()]
    assert [name.rpartition(".")[2] for name in zeroed] == ["bn3"] * 16
    assert state.model.fc.weight.std().item() == pytest.approx(0.01, rel=0.02)
    assert state.model.layer4[0].conv2.weight.std().item() == pytest.approx((2 / (512 * 9)) ** 0.5, rel=0.02)
    assert state.model.conv1.weight.is_contiguous(memory_format=torch.channels_last)
    torchvision.models.resnet50().load_state_dict(state.weights())


def test_the_small_model_loads_from_its_own_folder_with_plain_torch(exact_run):
    folder = Path(exact_run, "model")
    model = runpy.run_path(folder / "small_resnet.py")["SmallResNet"](classes=3, size=16)
    model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    images = torch.randn(2, 3, 16, 16)
    assert torch.equal(model.eval()(images), exact_run.model(images))


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16], ids=str)
def test_a_mixed_precision_step_is_close_to_a_float32_one(precision):
    config = resolve("small-images", {"image.size": 8, "batch_size": 8, "micro_batch": 8})
    images = torch.randint(256, (8, 8, 8, 3), generator=torch.manual_seed(0), dtype=torch.uint8)
    batch = Batch(images, torch.arange(8) % 2, 8, 0)

    def change(processor):
        task = build_task(config, TaskSpec.for_images(["a", "b"]), processor.device)
        state = TrainState(config, task, processor)
        before, step = state.model.fc.weight.detach().clone(), next(Geometry(8, 8, 8, 1).steps(0, 1))
        Stepper(config, task, state, Worker(processor)).take(step, [0], iter([batch]), 0.1)
        return state.model.fc.weight.detach() - before

    mixed, full = change(Processor(CPU.device, precision, 1)), change(CPU)
    assert 0 < (mixed - full).norm() < 0.05 * full.norm()
