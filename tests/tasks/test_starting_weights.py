"""A run that starts from other weights keeps the classes that it shares with them, and knows which weights."""

import pytest
import safetensors.torch
import timm
import torch
from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.driver.training import train
from sparkdl_sync.storage import locate
from tests import inline
from tests.images import class_folders
from tests.support import write_dataset
from tests.tables import fit_locally

STILL = {"lr.base": 1e-12, "max_steps": 1}


def tune(data, run, **settings):
    config = resolve("finetune", {"device": "cpu", "model": "test_resnet", "image.size": 32, "epochs": 1} | settings)
    train(config, locate(data), locate(run), 1, inline.in_this_process)
    return sds.load(run)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """The second has a new class, which sorts between the old ones."""
    folder = tmp_path_factory.mktemp("classes")
    made = []
    for classes in ("ac", "abc"):
        counts = {f"{split}/{name}": 3 for split in ("train", "val") for name in classes}
        made.append(write_dataset(class_folders(folder / f"{classes}-photos", counts), folder / classes))
    return made


@pytest.fixture
def weights(tmp_path):
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


@pytest.mark.parametrize("mode", ["head", "full"])
def test_fine_tuning_from_a_run_keeps_the_old_classes_weights_by_name(mode, datasets, weights, tmp_path, capsys):
    old = tune(datasets[0], tmp_path / "old", finetune={"weights": weights, "mode": mode})
    said = capsys.readouterr().err
    assert f"Reading the weights of test_resnet from {weights}" in said
    assert "Fetching" not in said
    new = tune(datasets[1], tmp_path / "new", init_from=old, finetune={"mode": mode}, **STILL)
    assert new.classes == ["a", "b", "c"]
    assert old.model.fc.weight.abs().max() > 1e-3
    torch.testing.assert_close(new.model.fc.weight[[0, 2]], old.model.fc.weight)
    torch.testing.assert_close(new.model.fc.bias[[0, 2]], old.model.fc.bias, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(new.model.conv1[0].weight, old.model.conv1[0].weight)


def test_a_users_model_keeps_them_too(datasets, tmp_path, capsys):
    def fit(classes, data, run, **settings):
        model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3), nn.Linear(3, classes))
        return sds.load(fit_locally(model, data, tmp_path / run, gangs=inline.in_this_process, **settings), model=model)

    old = fit(2, datasets[0], "old", epochs=1)
    new = fit(3, datasets[1], "new", init_from=old, **STILL)
    assert "with new weights for b" in capsys.readouterr().err
    torch.testing.assert_close(new.model[3].weight[[0, 2]], old.model[3].weight)


def test_other_weights_at_the_same_path_are_named_and_their_absence_is_no_change(datasets, weights, tmp_path):
    tune(datasets[0], tmp_path / "run", finetune={"weights": weights}, epochs=2, max_steps=1)
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), weights)
    with pytest.raises(sds.UsageError, match=r"the weights in finetune\.weights"):
        tune(datasets[0], tmp_path / "run", finetune={"weights": weights}, epochs=2)
    weights.unlink()
    assert tune(datasets[0], tmp_path / "run", finetune={"weights": weights}, epochs=2).status["step"] == 2
