"""A user's model on a list of features."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import sparkdl_sync as sds
from tests.support import weights_of

pytestmark = pytest.mark.usefixtures("without_spark")
FEATURES = ["a", "b.c", "vector"]


@pytest.fixture
def frame():
    rows = [
        (a, [b, c], np.roll([d, 0], n), a - 2 * b + d, "up" if a > 0 else "down")
        for n, (a, b, c, d) in enumerate(np.random.default_rng(0).normal(size=(301, 4)))
    ]
    return pd.DataFrame(rows, columns=["a", "b.c", "vector", "y", "side"])


def awkward():
    class Awkward(nn.Module):
        """It has frozen, unused, shared and seldom used parameters, a mask of infinities, and batch norm."""

        def __init__(self, dropout=0.0):
            super().__init__()
            self.frozen, self.unused, self.seldom = (
                nn.Linear(5, 8).requires_grad_(False),
                nn.Linear(3, 3),
                nn.Linear(8, 8),
            )
            self.first, self.second, self.out = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)
            self.second.weight = self.first.weight
            self.noise = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(dropout)) if dropout else nn.Identity()
            self.register_buffer("mask", torch.tensor([0, -torch.inf]))

        def forward(self, x):
            hidden = self.second(self.noise(self.first(self.frozen(x))).tanh())
            return self.out(self.seldom(hidden) if x[0, 0] > 1 else hidden)

    torch.manual_seed(0)
    return Awkward


def test_a_users_model_loss_and_optimizer_train_as_in_a_plain_pytorch_loop(frame, tmp_path):
    model, rows = awkward()(), frame.query("a < 1")[:24]
    optimizer = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5)
    parts = {"loss": nn.HuberLoss(), "optimizer": optimizer, "metrics": {"worst": lambda out, y: (out - y).abs()}}
    sizes = {"epochs": 4, "batch_size": 24, "micro_batch": 8, "lr": {"decay_fractions": []}}
    run = sds.fit(
        model, data=rows, val_data=rows, features=FEATURES, label="y", run=tmp_path, workers=2, **parts, **sizes
    )

    x = torch.tensor([[a, *bc, *vector] for a, bc, vector in rows[FEATURES].to_numpy()]).float()
    y, plain = torch.tensor(rows[["y"]].to_numpy()).float(), optimizer(model.parameters())
    for _ in range(4):
        plain.zero_grad()
        nn.HuberLoss()(model(x), y).backward()
        plain.step()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), atol=1e-5, rtol=1e-4)
    assert (
        run.metrics["val_worst"]
        == run.metrics["val_mae"]
        == pytest.approx((model(x) - y).abs().mean().item(), abs=1e-5)
    )


def test_neither_the_rows_order_nor_workers_nor_a_resume_change_a_users_model(frame, tmp_path):
    factory = functools.partial(awkward(), dropout=0.3)
    settings = {"features": FEATURES, "label": "y", "exact": True, "epochs": 3, "batch_size": 27, "micro_batch": 9}
    settings["transform"] = lambda x: x + 0.1 * torch.randn_like(x) * np.random.rand()
    settings["val_transform"] = nn.Identity()
    whole = sds.fit(factory, data=frame, run=tmp_path / "whole", workers=1, **settings)
    sds.fit(factory, data=frame[::-1], run=tmp_path / "cut", workers=3, max_steps=14, **settings)
    assert weights_of(sds.fit(factory, data=frame, run=tmp_path / "cut", workers=2, **settings)) == weights_of(whole)
    with pytest.raises(sds.UsageError, match="holds a run with other code"):
        sds.fit(nn.Linear(5, 1), data=frame, run=tmp_path / "cut", **settings)
    with pytest.raises(sds.UsageError, match=r"sds\.load\(run, model="):
        _ = sds.load(whole).model
    assert torch.equal(sds.load(whole, model=factory, transform=nn.Identity()).model.out.weight, whole.model.out.weight)


@pytest.mark.parametrize(
    ("bad", "features", "model", "message"),
    [
        (
            lambda a: None if a > 2 else a,
            ["a", "bad"],
            nn.Linear(2, 1),
            r"column bad is null or not finite in \d+ of 301",
        ),
        (lambda a: [a, np.inf], ["bad"], nn.Linear(2, 1), "column bad is null or not finite"),
        (lambda a: [a] * (1 + (a > 0)), ["bad"], nn.Linear(2, 1), "column bad has 1 to 2 values"),
        (abs, ["a", "side"], nn.Linear(2, 1), "column side holds 'down', which is not numbers"),
        (abs, ["vectr"], nn.Linear(2, 1), "Did you mean vector"),
        (abs, FEATURES, nn.Linear(4, 1), r"fails on 5 features \(a, b.c, vector\)"),
        (abs, FEATURES, nn.Linear(5, 3), "3 outputs, and the label y needs 1"),
    ],
    ids=range(7),
)
def test_a_bad_column_or_model_is_named_before_training(frame, bad, features, model, message, tmp_path):
    with pytest.raises(sds.UsageError, match=message):
        sds.fit(model, data=frame.assign(bad=frame.a.map(bad)), features=features, label="y", run=tmp_path / "run")
    assert not (tmp_path / "run" / "status.json").exists()
