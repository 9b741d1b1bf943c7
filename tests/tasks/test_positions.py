"""A plain array label that a model predicts position by position."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import jaccard_score
from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.images.encode import png
from tests.inline import in_this_process
from tests.tables import fit_locally, write_frame, write_named_table


def test_miou_and_accuracy_pool_the_positions_that_the_loss_counts(tmp_path):
    torch.manual_seed(0)
    x, y = torch.randn(21, 2, 6), torch.randint(3, (21, 6))
    y[torch.rand(21, 6) < torch.rand(21, 1)] = -1
    table = write_named_table(tmp_path / "data", y, input=x)
    parts = {"loss": nn.CrossEntropyLoss(ignore_index=-1)}
    run = fit_locally(nn.Conv1d(2, 5, 1), table, tmp_path / "run", parts, gangs=in_this_process, epochs=1, batch_size=4)
    labels, predicted = y[y >= 0], run.model(x).argmax(1)[y >= 0]
    assert run.metrics["val_miou"] == pytest.approx(jaccard_score(labels, predicted, average="macro"))
    assert run.metrics["val_top1"] == pytest.approx((labels == predicted).double().mean().item())


@pytest.mark.parametrize("is_flat", [False, True])
def test_an_array_label_stays_on_its_image_unless_augmentation_is_asked_for(tmp_path, capsys, is_flat):
    maps = np.random.default_rng(0).integers(2, size=(16, 8, 8))
    images = [png(np.kron(255 * each, np.ones((10, 15))).astype(np.uint8)) for each in maps]
    frame = pd.DataFrame({"photo": images, "y": (maps.reshape(16, -1) if is_flat else maps).tolist()})
    table = write_frame(tmp_path / "data", frame, features={"input": sds.Image("photo")}, label="y")
    settings = {"gangs": in_this_process, "epochs": 5, "batch_size": 4, "lr": 0.1}
    assert (
        fit_locally(nn.Conv2d(3, 2, 1), table, tmp_path / "a", image={"size": 8}, **settings).metrics["val_miou"] == 1
    )
    assert "at random" not in capsys.readouterr().err
    fit_locally(nn.Conv2d(3, 2, 1), table, tmp_path / "b", image={"size": 8, "augment": True}, max_steps=1, **settings)
    assert "flipped at random, and y is not" in capsys.readouterr().err
