"""`finetune` from a file of weights."""

import pytest
import timm
import torch

import sparkdl_sync as sds
from tests.images import class_folders
from tests.support import train_locally, weights_of, write_dataset


@pytest.mark.parametrize("mode", ["head", "full"])
def test_a_local_weights_file_is_tuned_alike_on_any_workers(mode, tmp_path):
    start = timm.create_model("test_resnet", pretrained=False).state_dict()
    torch.save({"state_dict": {f"module.{name}": tensor for name, tensor in start.items()}}, tmp_path / "weights.pth")
    data = write_dataset(
        class_folders(tmp_path / "source", {"train/a": 30, "train/b": 7, "val/a": 3, "val/b": 2}), tmp_path / "data"
    )
    settings = {
        "model": "test_resnet",
        "finetune.weights": tmp_path / "weights.pth",
        "finetune.mode": mode,
        "image.size": 64,
    }
    one, two = (train_locally(data, tmp_path / str(n), n, "finetune", **settings, epochs=2, exact=True) for n in (1, 2))
    assert weights_of(one) == weights_of(two)
    tuned = one.model.state_dict()["conv1.0.weight"]
    assert (torch.equal(tuned, start["conv1.0.weight"]), torch.allclose(tuned, start["conv1.0.weight"], atol=0.01)) == (
        mode == "head",
        True,
    )


def test_a_mistyped_model_and_a_pickle_with_code_are_refused(dataset, tmp_path):
    with pytest.raises(sds.UsageError, match="Did you mean convnext_tiny"):
        train_locally(dataset, tmp_path / "run", 1, "finetune", model="convnxt_tiny")
    torch.save({"weight": print}, tmp_path / "weights.pth")
    with pytest.raises(sds.UsageError, match="not a state dict of plain tensors"):
        train_locally(dataset, tmp_path / "run", 1, "finetune", finetune={"weights": tmp_path / "weights.pth"})
