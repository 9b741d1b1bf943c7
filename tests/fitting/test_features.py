"""A dict of features, row weights and several labels, from a pandas frame to its predictions."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn

import sparkdl_sync as sds
from tests.images import encoded, pixels

pytestmark = pytest.mark.usefixtures("without_spark")


@pytest.fixture(scope="module")
def weighted():
    random = np.random.default_rng(0)
    points = random.normal(size=(32, 2)).astype("float32")
    return points, random.integers(2, size=32), random.choice([0, 0.5, 4], 32)


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0]))], ids=["usual", "own"])
def test_row_weights_give_the_weighted_mean_of_plain_torch(loss, weighted, tmp_path):
    frame = pd.DataFrame(dict(zip(["features", "label", "w"], map(list, weighted), strict=True)))
    model = nn.Linear(2, 2)
    settings = {"epochs": 1, "batch_size": 32, "micro_batch": 8, "optimizer": lambda p: torch.optim.SGD(p, lr=1.0)}
    run = sds.fit(model, data=frame, val_data=frame, weight="w", loss=loss, metrics=["auc"], run=tmp_path, **settings)

    points, labels, weights = map(torch.tensor, weighted)
    by_row = weights * (1 if loss is None else loss.weight[labels])
    plain = copy.deepcopy(model)
    (nn.functional.cross_entropy(plain(points), labels, reduction="none") * by_row / by_row.sum()).sum().backward()
    torch.optim.SGD(plain.parameters(), lr=1.0).step()
    torch.testing.assert_close(run.model.state_dict(), plain.state_dict())
    positive = plain(points).softmax(1)[:, 1].detach()
    assert run.metrics["val_auc"] == pytest.approx(roc_auc_score(labels, positive, sample_weight=weights))
    assert run.metrics["val_top1"] == pytest.approx(np.average((positive > 0.5) == labels, weights=weights))


class Shop(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(3, 2)

    def forward(self, user, price):
        return self.users(user) * price[:, None]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"user": "name", "price": "price"}, r"name holds 'name 0', which is not numbers.*sds.Category\('name'\)"),
        ({"user": "user", "price": "holes"}, "holes is null or not finite in 20 of 40 rows"),
        ({"user": "user", "price": "label"}, "label is also a feature"),
        ({"user": "user", "cost": "price"}, "features are called user, cost, and Shop.forward takes user, price"),
        ({"user": "price", "price": "price"}, r"fails on user \(float32, rows\), price"),
        ([sds.Category("user")], "go in a dict"),
    ],
    ids=range(6),
)
def test_features_that_do_not_fit_are_named_before_training(features, message, tmp_path):
    rows = [(n % 3, f"name {n}", n / 9, None if n < 20 else n / 2, n % 2) for n in range(40)]
    frame = pd.DataFrame(rows, columns=["user", "name", "price", "holes", "label"])
    with pytest.raises(sds.UsageError, match=message):
        sds.fit(Shop, data=frame, features=features, run=tmp_path)
    assert not (tmp_path / "status.json").exists()


def test_a_list_of_features_suits_the_model_that_it_is_for(tmp_path):
    frame = pd.DataFrame({"user": n % 3, "price": n / 9, "sku": n + 2**24, "label": n % 2} for n in range(60))
    by_argument = sds.fit(Shop, data=frame, features=["user", "price"], run=tmp_path / "shop", epochs=1)
    assert by_argument.transform(frame).error.isna().sum() == 60
    with pytest.raises(sds.UsageError, match="sku has ids above 16,777,216"):
        sds.fit(nn.Embedding(3, 2), data=frame, features=["sku"], run=tmp_path / "ids")


def test_a_loss_of_ones_own_may_take_outputs_of_any_shape(tmp_path):
    def gaussian(outputs, labels):
        return ((outputs[:, 0] - labels).square() / outputs[:, 1].exp() + outputs[:, 1]).mean()

    frame = pd.DataFrame({"x": [n / 40], "label": n / 7} for n in range(40))
    run = sds.fit(nn.Linear(1, 2), data=frame, val_data=frame, features={"x": "x"}, loss=gaussian, run=tmp_path)
    outputs = torch.tensor(np.stack(run.transform(frame).prediction))
    assert run.metrics["val_loss"] == pytest.approx(gaussian(outputs, torch.arange(40) / 7).item())


def test_a_users_model_is_evaluated_on_a_frame(tmp_path):
    frame = pd.DataFrame({"x": n / 50, "v": [n % 3, 1], "label": n / 7} for n in range(50))
    run = sds.fit(nn.Linear(3, 1), data=frame, val_data=frame, features=["x", "v"], loss=nn.L1Loss(), run=tmp_path)
    assert {"train_loss": run.metrics["train_loss"]} | run.evaluate(frame) == pytest.approx(run.metrics)
    assert [path.name[:6] for path in (tmp_path / ".data").iterdir()] == ["table-"]


def test_a_recipe_learns_several_labels_for_an_image(tmp_path):
    colours = np.array(["red", "green", "blue"])
    lit = np.random.default_rng(0).random((96, 3)) < 0.5
    frame = pd.DataFrame(
        {"image": encoded(pixels(n) // 4 + (flags * 180).astype("uint8")), "label": colours[flags].tolist()}
        for n, flags in enumerate(lit)
    )
    settings = {"epochs": 15, "batch_size": 32, "metrics": ["f1"]}
    run = sds.fit("small-images", data=frame, val_data=frame, run=tmp_path, **settings)
    assert run.classes == sorted(colours)
    predicted = [[colour in labels for colour in colours] for labels in run.transform(frame).prediction]
    assert 0.9 < run.metrics["val_f1"] == pytest.approx(f1_score(lit, predicted, average="macro"))
