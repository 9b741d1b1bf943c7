"""Whole runs of the built-in models."""

import pytest

from tests.support import train_locally, weights_of

pytestmark = pytest.mark.gpu
PHOTOS = {"image.pipeline": "photo", "image.size": 16}


@pytest.mark.parametrize(
    "settings",
    [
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
