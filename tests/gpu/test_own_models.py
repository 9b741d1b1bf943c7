"""Whole runs of a user's model, on rows of numbers."""

import functools

import pytest
import torch
from torch import nn

from tests.gpu.scoring import values_on
from tests.support import train_locally, weights_of
from tests.tables import fit_locally, write_table, write_typed_table

pytestmark = pytest.mark.gpu
X = torch.randn(256, 3, generator=torch.Generator().manual_seed(0))


def test_bce_on_probabilities_learns_in_bfloat16_with_a_transform_and_a_metric_that_need_the_cpu(tmp_path, device):
    table, mean = write_table(tmp_path / "data", X + 5, X[:, 0] > 0), torch.full((3,), 5.0)
    parts = {
        "loss": nn.BCELoss(),
        "transform": lambda x: x - mean,
        "metrics": {"right": lambda outputs, labels: (outputs.numpy().round() == labels.numpy()).mean()},
    }
    settings = {"device": device, "precision": "bfloat16", "lr": 0.1, "batch_size": 32}
    run = fit_locally(lambda: nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()), table, tmp_path / "run", parts, **settings)
    assert run.metrics["val_right"] == pytest.approx(run.metrics["val_top1"])
    assert run.metrics["val_top1"] > 0.95


def test_a_regression_on_raw_numbers_keeps_their_digits_in_validation_and_scoring(tmp_path, device):
    years = torch.arange(1950.0, 2030)[:, None]
    prices = 100 * years + 48_300
    model = nn.Sequential(nn.Unflatten(1, (1, 1)), nn.Conv1d(1, 1, 1), nn.Flatten())
    model[1].load_state_dict({"weight": torch.tensor([[[100.0]]]), "bias": torch.tensor([48_300.0])})
    table = write_table(tmp_path / "data", years, prices)
    run = fit_locally(model, table, tmp_path / "run", device=device, lr=1e-9, epochs=1)
    assert run.metrics["val_mae"] < 0.1
    assert [price for (price,) in values_on(device, run, x=[[2019], [2020]])] == pytest.approx(
        [250_200, 250_300], abs=0.1
    )


def test_adafactor_resumes_to_identical_weights(tmp_path, device):
    table = write_table(tmp_path / "data", X, X.sum(1))
    fit = functools.partial(
        fit_locally,
        lambda: nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)),
        table,
        parts={"optimizer": torch.optim.Adafactor},
        device=device,
        exact=True,
        batch_size=32,
        epochs=3,
    )
    early = fit(tmp_path / "resumed", max_steps=5).metrics["val_mse"]
    resumed = fit(tmp_path / "resumed")
    assert weights_of(resumed) == weights_of(fit(tmp_path / "whole"))
    assert resumed.metrics["val_mse"] < early


def test_a_sparse_embedding_learns_with_clipping_and_leaves_other_rows_alone(tmp_path, device):
    ids = torch.arange(256)[:, None] % 16
    model = nn.Sequential(nn.Embedding(100, 2, sparse=True), nn.Flatten())
    table = write_table(tmp_path / "data", ids.float(), ids % 2)
    run = fit_locally(model, table, tmp_path / "run", device=device, lr=0.3, clip_norm=1, best="auc", exact=True)
    assert run.metrics["val_auc"] == 1
    assert torch.equal(run.model[0].weight[16:], model[0].weight[16:])


def test_tabular_learns_a_weighted_regression_and_scores_it(tmp_path, device):
    sizes, shops = X[:, 0].double().numpy(), (torch.arange(256) % 3).numpy()
    table = write_typed_table(tmp_path / "data", sizes, shops, 50_000 + 100 * sizes + 300 * shops)
    run = train_locally(table, tmp_path / "run", 1, "tabular", device=device, epochs=30, batch_size=64)
    assert run.metrics["val_rmse"] < 40
    assert values_on(device, run, size=[0.0], shop=["2"])[0] == pytest.approx([50_600], abs=60)
