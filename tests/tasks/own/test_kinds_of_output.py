"""Several labels for a row, one-hot labels, and outputs of any shape."""

import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn

from tests.tables import write_table


def scored(run, features):
    table = run.transform(pd.DataFrame({"x": features.tolist()}))
    return torch.tensor(list(map(list, table["probability" if "probability" in table else "prediction"]))).float()


def test_several_labels_get_a_probability_each(fit, rows, tmp_path):
    features, flags = rows[0], (rows[0] > 0).long()
    data = write_table(tmp_path / "flags", features, flags)
    run = fit(nn.Linear(3, 3), data=data, loss=nn.BCEWithLogitsLoss(), require={"f1": 0})
    probabilities = run.model(features).sigmoid().detach()
    torch.testing.assert_close(scored(run, features), probabilities)
    assert run.metrics["val_top1"] == pytest.approx(((probabilities > 0.5) == flags).double().mean().item())
    assert run.metrics["val_f1"] == pytest.approx(f1_score(flags, probabilities > 0.5, average="macro"))


def test_one_hot_labels_train_as_their_classes_do(fit, rows, tmp_path):
    model = nn.Linear(3, 2)
    data = write_table(tmp_path / "one-hot", rows[0], nn.functional.one_hot(rows[1]))
    # The two tables are shuffled differently, so a step takes all the rows.
    run = fit(model, data=data, loss=nn.CrossEntropyLoss(), batch_size=48)
    by_class = fit(model, "by class", batch_size=48)
    assert run.metrics == pytest.approx(by_class.metrics)
    torch.testing.assert_close(scored(run, rows[0]), scored(by_class, rows[0]))


def test_a_class_at_each_position_is_learnt_and_predicted(fit, rows, tmp_path):
    features = rows[0]
    grid = torch.randint(3, (48, 2, 2))
    model = nn.Sequential(nn.Linear(3, 12), nn.Unflatten(1, (3, 2, 2)))
    run = fit(model, data=write_table(tmp_path / "grid", features, grid))
    logits = run.model(features).detach()
    assert run.metrics["val_loss"] == pytest.approx(nn.functional.cross_entropy(logits, grid).item())
    assert run.metrics["val_top1"] == pytest.approx((logits.argmax(1) == grid).double().mean().item())
    assert scored(run, features).tolist() == logits.argmax(1).flatten(1).tolist()


def test_a_regression_of_any_shape_has_an_rmse(fit, rows, tmp_path):
    features, values = rows[0], torch.randn(48, 1, 2, 2)
    model = nn.Sequential(nn.Linear(3, 4), nn.Unflatten(1, (1, 2, 2)))
    run = fit(model, data=write_table(tmp_path / "values", features, values))
    assert run.metrics["val_rmse"] == pytest.approx((run.model(features) - values).square().mean().sqrt().item())


def test_an_embedding_gets_whole_numbers_as_integers(fit, tmp_path):
    ids = torch.randint(9, (48, 4))
    model = nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(8, 2))
    run = fit(model, data=write_table(tmp_path / "ids", ids.float(), ids[:, 0] % 2))
    torch.testing.assert_close(scored(run, ids), run.model(ids).softmax(1))
    assert run.transform(pd.DataFrame({"x": [[1, 2, 3, 4.5]]})).error[0] == "a feature is not a whole number"
