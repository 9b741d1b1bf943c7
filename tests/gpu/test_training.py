"""Whole runs of the built-in models."""

import pytest
import safetensors.torch
import timm
import torch

from tests.gpu.scoring import values_on
from tests.support import train_locally, weights_of

pytestmark = pytest.mark.gpu
PHOTOS = {"image.pipeline": "photo", "image.size": 16}


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer.name": "muon", "lr.base": 0.02, "ema": 0.5},
        {"compile": True},
        {"precision": "float16"},
        {"optimizer.name": "adamw", "lr.base": 0.01, "mixup": 0.2},
        {"optimizer.name": "lars", "lr.base": 5},
        {"image.decoder": "device"},
    ],
    ids=lambda settings: "=".join(map(str, next(iter(settings.items())))),
)
def test_each_setting_learns_from_jpegs_across_a_resume(jpegs, tmp_path, device, settings, capsys):
    settings = PHOTOS | settings | {"device": device, "epochs": 6, "batch_size": 32, "micro_batch": 16}
    train_locally(jpegs, tmp_path, 1, max_steps=10, **settings)
    run = train_locally(jpegs, tmp_path, 1, **settings)
    assert run.status["workers"][0]["device"] == device
    assert run.metrics["val_top1"] > 0.9
    said = capsys.readouterr().err
    assert "without a CUDA graph" not in said
    assert "would not pin" not in said


def test_an_exact_run_with_a_graph_processes_and_a_resume_equals_a_plain_one(jpegs, exact_settings, tmp_path, device):
    settings = PHOTOS | exact_settings | {"device": device}
    plain = train_locally(jpegs, tmp_path / "plain", 1, cuda_graph=False, loader={"processes": 0}, **settings)
    train_locally(jpegs, tmp_path / "quick", 1, max_steps=8, loader={"processes": 2}, **settings)
    quick = train_locally(jpegs, tmp_path / "quick", 1, loader={"processes": 3}, **settings)
    assert weights_of(quick) == weights_of(plain)
    assert quick.history["train_loss"].equals(plain.history["train_loss"])


def test_muon_and_the_average_of_the_weights_take_the_steps_that_a_cpu_takes(jpegs, tmp_path, device):
    settings = PHOTOS | {"precision": "float32", "batch_size": 32, "micro_batch": 16, "max_steps": 2, "ema": 0.5}
    settings |= {"optimizer.name": "muon", "lr.base": 0.02, "lr.warmup": "none", "optimizer.adamw_lr": 1e-4}
    ours = train_locally(jpegs, tmp_path / "ours", 1, device=device, **settings).model.state_dict()
    of_cpu = train_locally(jpegs, tmp_path / "cpu", 1, **settings).model.state_dict()
    early = train_locally(jpegs, tmp_path / "early", 1, **settings | {"max_steps": 1}).model.state_dict()
    filters = [name for name, tensor in ours.items() if tensor.ndim == 4]
    assert filters
    for name in filters:
        assert (ours[name] - of_cpu[name]).norm() < 0.1 * (of_cpu[name] - early[name]).norm(), name


def test_images_get_the_scores_that_a_cpu_gives_them(exact_run, source, device):
    rows = [file.read_bytes() for file in sorted(source.glob("val/*/*"))] + [b"not an image"]
    *ours, unread = values_on(device, exact_run, image=rows)
    expected = values_on("cpu", exact_run, image=rows[:-1])
    # Small probabilities show a logit's rounding, which TF32 would raise to about 1e-3.
    logs = [torch.tensor(scores).log() for scores in (ours, expected)]
    torch.testing.assert_close(*logs, atol=2e-4, rtol=0)
    assert unread is None


def test_tuning_the_last_layer_learns_and_leaves_the_others_alone(jpegs, tmp_path, device):
    torch.manual_seed(0)
    start = timm.create_model("test_resnet", pretrained=False).state_dict()
    safetensors.torch.save_file(start, tmp_path / "start.safetensors")
    settings = {"model": "test_resnet", "finetune.weights": tmp_path / "start.safetensors", "image.size": 64}
    run = train_locally(jpegs, tmp_path / "run", 1, "finetune", device=device, **settings)
    assert run.metrics["val_top1"] > 0.9
    assert torch.equal(run.model.state_dict()["conv1.0.weight"], start["conv1.0.weight"])
