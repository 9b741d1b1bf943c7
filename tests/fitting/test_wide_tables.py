"""A table of many columns is read as arrays, and means what its columns do."""

import json

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import sparkdl_sync as sds

pytestmark = pytest.mark.usefixtures("without_spark")
NAMES = [f"c.{number}" for number in range(120)]
VALUES = np.random.default_rng(0).normal(size=(200, 120))


@pytest.fixture
def frame():
    columns = dict(zip(NAMES, VALUES.T, strict=True)) | {"c.3": np.arange(200) % 3, "label": 3 * VALUES[:, 77]}
    return pd.DataFrame(columns)


def test_many_columns_give_the_dataset_of_one_array_and_a_bad_one_is_named(frame, tmp_path):
    model = nn.Linear(120, 1)
    of_columns = sds.fit(model, data=frame, features=NAMES, run=tmp_path / "columns", max_steps=1)
    joined = pd.DataFrame({"x": list(frame[NAMES].to_numpy()), "label": frame.label})
    of_array = sds.fit(model, data=joined, features="x", run=tmp_path / "array", max_steps=1)
    assert of_columns.metrics == of_array.metrics
    assert of_columns.evaluate(frame) == pytest.approx(of_array.evaluate(joined))

    bad = frame.assign(**{"c.50": (frame["c.3"] - 1) * np.inf})
    with pytest.raises(sds.UsageError, match=r"The column c\.50 is null or not finite in 200 of 200 rows"):
        sds.fit(model, data=bad, features=NAMES, run=tmp_path / "bad")
    with pytest.raises(sds.UsageError, match=r"The column c\.50 is null or not finite in 200 of 200 rows"):
        of_columns.evaluate(bad)
    row = frame.iloc[0]
    expected = of_columns.model(torch.tensor([[float(row[name]) for name in NAMES]])).item()
    assert of_columns.transform(frame).prediction[0] == pytest.approx(expected, abs=1e-6)


def test_tabular_finds_each_columns_quantiles_and_scores_it_by_name(frame, tmp_path):
    run = sds.fit("tabular", data=frame, val_data=frame, run=tmp_path / "run", epochs=2, batch_size=64)
    (feature,) = json.loads((tmp_path / "run/model/model.json").read_text())["schema"]["features"]
    quantiles = feature["quantiles"][feature["members"].index("c.77")]
    expected = np.quantile(VALUES[:, 77], np.arange(129) / 128, method="inverted_cdf")
    assert set(expected) <= set(quantiles) <= set(VALUES[:, 77])  # The ends of wide gaps are among them too.

    backwards = frame[frame.columns[::-1]]
    scored = run.transform(backwards)
    assert run.metrics["val_mae"] == pytest.approx((scored.prediction - scored.label).abs().mean(), rel=1e-4)
    theirs = mlflow.pyfunc.load_model(run.export(tmp_path / "mlflow", format="mlflow")).predict(backwards[:20])
    np.testing.assert_allclose(theirs.prediction, scored.prediction[:20], atol=1e-4)
