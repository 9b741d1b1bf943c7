"""With `balance`, rare classes are found, and the probabilities are still those of the data."""

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss, recall_score
from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.driver.scored_tables import _with_chosen_probability
from sparkdl_sync.formats.outputs import Outputs

pytestmark = pytest.mark.usefixtures("without_spark")
RANDOM = np.random.default_rng(0)
IS_RARE = RANDOM.random(2000) < 0.05
X = RANDOM.normal(size=(2000, 1)) + 1.5 * IS_RARE[:, None]
NAMES = np.where(IS_RARE, "fraud", "legit")


def fit(model, labels, folder, **settings):
    rows = pd.DataFrame({"x": X[:, 0], "label": labels})
    settings = {"balance": True, "metrics": ["recall"], "batch_size": 500, "micro_batch": 500} | settings
    return sds.fit(model, data=rows, val_data=rows, features=["x"], run=folder, **settings), rows[["x"]]


@pytest.mark.parametrize(
    ("outputs", "labels"), [(2, NAMES), (1, NAMES), (2, IS_RARE.astype(int))], ids=["softmax", "sigmoid", "numbers"]
)
def test_the_probabilities_are_the_datas_and_the_predictions_a_balanced_models(tmp_path, outputs, labels):
    run, rows = fit(lambda: nn.Linear(1, outputs), labels, tmp_path, epochs=20, lr=0.1)
    scored = run.transform(rows)
    rare = labels[IS_RARE][0]
    probabilities = np.stack(scored.probability)
    of_rare = probabilities[:, run.classes.index(str(rare))]
    assert np.abs(of_rare - LogisticRegression().fit(X, IS_RARE).predict_proba(X)[:, 1]).mean() < 0.005
    weighted = LogisticRegression(class_weight="balanced").fit(X, IS_RARE).predict(X)
    assert np.mean((scored.prediction == rare) == weighted) > 0.98

    assert run.metrics["val_recall"] == pytest.approx(recall_score(IS_RARE, scored.prediction == rare))
    assert run.metrics["val_top1"] == pytest.approx(accuracy_score(labels, scored.prediction))
    assert run.metrics["val_loss"] == pytest.approx(log_loss(IS_RARE, of_rare), rel=1e-4)
    logits = run.model(torch.tensor(X).float()).detach()
    bare = logits.softmax(1)[:, 1] if outputs == 2 else logits.sigmoid()[:, 0]
    assert bare.numpy() == pytest.approx(probabilities[:, 1], abs=1e-6)


@pytest.mark.parametrize("balance", [True, False])
def test_a_short_run_of_a_recipe_is_calibrated_too(tmp_path, balance):
    run, rows = fit("tabular", NAMES, tmp_path, epochs=3, balance=balance)
    assert np.stack(run.transform(rows).probability)[:, 0].mean() == pytest.approx(IS_RARE.mean(), abs=0.015)
    assert (run.metrics["val_recall"] > 0.6) == balance


def test_the_onnx_file_predicts_by_the_same_thresholds(tmp_path):
    run, rows = fit(lambda: nn.Linear(1, 2), NAMES, tmp_path / "run", epochs=3, lr=0.1)
    session = onnxruntime.InferenceSession(run.export(tmp_path / "model.onnx"))
    (predictions,) = session.run(["prediction"], {"x": X[:, 0].astype(np.float32)})
    assert predictions.tolist() == run.transform(rows).prediction.tolist()


def test_a_single_probability_is_that_of_the_prediction():
    results = pa.record_batch({"prediction": ["b", None], "values": [[0.8, 0.2], None], "error": [None, "bad"]})
    (kept,) = _with_chosen_probability(Outputs(thresholds=(0.9, 0.1)), lambda: [results])
    assert kept["values"].to_pylist() == [[0.2], None]
