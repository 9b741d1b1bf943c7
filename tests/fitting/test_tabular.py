"""The settings, losses and explanations of the recipe `tabular`."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import sparkdl_sync as sds
from sparkdl_sync.tasks.metrics import average_precision

pytestmark = pytest.mark.usefixtures("without_spark")
RATES = {"a": 0.2, "b": 1.0, "c": 4.0}


@pytest.fixture(scope="module")
def claims():
    rng = np.random.default_rng(0)
    kinds = rng.choice(list(RATES), 6000)
    return pd.DataFrame({"kind": kinds, "noise": rng.random(6000), "y": rng.poisson(pd.Series(kinds).map(RATES))})


def fit(table, run, **settings):
    return sds.fit("tabular", data=table, val_data=table, label="y", run=run, **settings)


@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.5)])
def test_counts_are_predicted_by_their_rate_and_the_loss_is_the_deviance(loss, power, claims, tmp_path):
    run = fit(claims, tmp_path / "run", loss=loss)
    predicted = sds.load(run).transform(claims).prediction
    assert predicted.groupby(claims.kind).mean().to_dict() == pytest.approx(RATES, rel=0.15)
    mean = claims.y.mean()
    deviance = metrics.mean_tweedie_deviance(claims.y / mean, predicted / mean, power=power)
    assert [run.metrics["val_loss"], run.evaluate(claims)["val_loss"]] == pytest.approx([deviance] * 2, rel=1e-4)
    if power == 1:
        session = onnxruntime.InferenceSession(run.export(tmp_path / "model.onnx"))
        exported = session.run(None, {name: claims[name].to_numpy()[:9] for name in ("kind", "noise")})[0]
        np.testing.assert_allclose(exported.ravel(), predicted[:9], rtol=1e-4)


def test_a_quantile_is_predicted_with_the_pinball_loss(claims, tmp_path):
    scales = claims.kind.map(RATES)
    table = claims.assign(y=np.random.default_rng(0).exponential(scales))
    run = fit(table, tmp_path, loss="quantile", tabular={"quantile": 0.9})
    predicted = run.transform(table).prediction
    assert (predicted / scales).mean() == pytest.approx(stats.expon.ppf(0.9), rel=0.1)
    pinball = metrics.mean_pinball_loss(table.y, predicted, alpha=0.9) / table.y.std(ddof=0)
    assert run.metrics["val_loss"] == pytest.approx(pinball, rel=1e-4)


@pytest.mark.parametrize(
    ("shift", "settings", "words"),
    [
        (-1, {"loss": "poisson"}, "never negative.*runs from -1"),
        (0, {"loss": "poisson", "data.task": "classification"}, "read as classes"),
        (0, {"tabular.quantile": 0.9}, "tabular.loss is not quantile"),
        (0, {"width": 64}, "Did you mean tabular.width"),
    ],
)
def test_what_cannot_be_honoured_is_refused(shift, settings, words, claims, tmp_path):
    with pytest.raises(sds.UsageError, match=words):
        fit(claims.assign(y=claims.y + shift), tmp_path, **settings)


def test_the_shape_is_stored_with_the_model_and_kept_by_the_next(claims, tmp_path):
    shape = {"width": 24, "depth": 3, "dropout": 0.25, "loss": "poisson"}
    old = fit(claims, tmp_path / "old", tabular=shape, max_steps=3)
    body = sds.load(old).model.body
    assert ([layer.out_features for layer in body[::3]], body[2].p) == ([24] * 3, 0.25)
    new = fit(claims, tmp_path / "new", init_from=old, lr=1e-9, max_steps=1)
    np.testing.assert_allclose(new.transform(claims).prediction, old.transform(claims).prediction, rtol=1e-4)


def test_three_epochs_learn_a_simple_rule_from_a_small_table(tmp_path):
    x = np.arange(1000) / 1000
    table = pd.DataFrame({"x": x, "quarter": (4 * x).astype(int).astype(str), "y": x > 0.5})
    assert fit(table, tmp_path, epochs=3).metrics["val_top1"] > 0.98


def test_merged_passes_train_as_an_exact_run_does_up_to_rounding(claims, tmp_path):
    merged, separate = (fit(claims, tmp_path / str(on), exact=on, max_steps=2) for on in (False, True))
    torch.testing.assert_close(merged.model.state_dict(), separate.model.state_dict(), atol=2e-4, rtol=1e-3)


def test_importance_is_the_rise_of_the_loss_when_a_column_is_shuffled(claims, tmp_path):
    rng = np.random.default_rng(1)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=len(claims)), "D")
    table = claims.assign(day=days, x=rng.normal(size=len(claims))).rename(columns={"noise": "<b>noise"})
    table["y"] = np.where(table.x + table.kind.map(RATES) / 4 + rng.normal(size=len(table)) / 2 > 1.5, "hit", "miss")
    run = fit(table, tmp_path, epochs=4)

    def chances(rows):
        return np.stack(run.transform(rows).probability)[:, 0]

    shuffled = [table.assign(**{name: rng.permutation(table[name])}) for name in run.importance.index]
    usual, *losses = (metrics.log_loss(table.y == "hit", chances(rows)) for rows in [table, *shuffled])
    assert run.importance.index[:2].tolist() == ["x", "kind"]
    assert run.importance.tolist() == pytest.approx(np.subtract(losses, usual), rel=0.2, abs=0.01)
    assert "<td>&lt;b&gt;noise</td>" in (tmp_path / "report.html").read_text()
    expected = metrics.average_precision_score(table.y == "hit", chances(table))
    assert run.metrics["val_average_precision"] == pytest.approx(expected, abs=1e-4)


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans(), st.integers(1, 4)), min_size=1, max_size=30))
def test_average_precision_is_that_of_scikit_learn_with_ties_and_weights(rows):
    scores, labels, weights = map(np.array, zip((2, True, 1), *rows, strict=True))
    expected = metrics.average_precision_score(labels, scores, sample_weight=weights)
    assert average_precision(scores[:, None], labels[:, None], weights, 0) == pytest.approx(expected)
