"""`tabular`, embeddings and `finetune-text` keep the guarantee, and score raw rows as they validated."""

import datetime
import os
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.metrics import accuracy_score, roc_auc_score, root_mean_squared_error
from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.runs import messages
from sparkdl_sync.runs.recorder import Recorder
from tests.support import shared_data, weights_of

pytestmark = pytest.mark.usefixtures("without_spark")


def trained_twice(recipe, frame, folder, monkeypatch, shard="auto", **options):
    """Train on one worker; and, from the rows in another order, on two of which one is killed. Give the first run."""
    options |= {"exact": True, "checkpoint.every_steps": 3}
    whole = sds.fit(recipe, data=frame, run=folder / "whole", workers=1, **options)
    record = Recorder.record

    def record_and_kill(self, event):
        record(self, event)
        if isinstance(event, messages.CheckpointWritten) and event.step == 3 and self.status["attempts"] == 1:
            os.kill(self.status["workers"][1]["pid"], signal.SIGKILL)

    monkeypatch.setattr(Recorder, "record", record_and_kill)
    killed = sds.fit(recipe, data=frame[::-1], run=folder / "killed", workers=2, shard=shard, **options)
    assert killed.status["attempts"] == 2
    assert weights_of(killed) == weights_of(whole)
    return whole


def test_tabular(tmp_path, monkeypatch):
    loans = pd.read_csv(shared_data("tables") / "credit.csv")
    train, val = loans.query("Price % 4 == 0"), loans.query("Price % 8 == 1")
    options = {"val_data": val, "label": "Status", "epochs": 3, "batch_size": 128}
    run = trained_twice("tabular", train, tmp_path, monkeypatch, "all", **options)
    scored = run.transform(val)
    auc = roc_auc_score(scored.Status == "good", np.stack(scored.probability)[:, 1])
    assert 0.75 < run.metrics["val_auc"] == pytest.approx(auc, abs=1e-4)
    assert run.metrics["val_top1"] == pytest.approx(np.mean(scored.Status == scored.prediction))
    page = (tmp_path / "whole" / "report.html").read_text()
    assert all(part in page for part in ("ROC curve", "Precision and recall", ">best</text>"))


class Ratings(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.students = nn.Embedding(sizes["student"], 4, sparse=True)
        self.lecturers = nn.Embedding(sizes["lecturer"], 4, sparse=True)
        self.out = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 1))

    def forward(self, student, lecturer):
        return self.out(self.students(student) + self.lecturers(lecturer)) + 3


def test_embeddings(tmp_path, monkeypatch):
    ratings = pd.read_csv(shared_data("tables") / "lecture-ratings.csv").query("s < 60")
    train, val = ratings.query("(s + d) % 5 > 0"), ratings.query("(s + d) % 5 == 0")
    features = {"student": sds.Category("s"), "lecturer": sds.Category("d")}
    options = {"features": features, "label": "y", "best": "val_rmse", "patience": 2, "epochs": 40, "lr": 0.1}
    run = trained_twice(Ratings, train, tmp_path, monkeypatch, val_data=val, **options)
    scored = run.transform(val)
    assert run.metrics["val_rmse"] == pytest.approx(root_mean_squared_error(scored.y, scored.prediction))
    assert run.metrics["val_rmse"] == run.history.val_rmse.min() < run.history.val_rmse.iloc[-1]
    assert run.vocabulary["lecturer"][1:] == sorted(set(train.d))


def test_text(tmp_path, monkeypatch):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "a", "very", "film"]
    folder = tmp_path / "encoder"
    transformers.BertTokenizerFast(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **shape)).save_pretrained(folder)
    rows = [(f"a {'very ' * (n % 7)}{['bad', 'good'][n % 2]} film {n}", ["no", "yes"][n % 2]) for n in range(200)]
    frame = pd.DataFrame([*rows, (None, "no")], columns=["review", "label"])
    options = {"model": folder, "val_data": frame, "epochs": 6, "lr": 0.02}
    run = trained_twice("finetune-text", frame, tmp_path, monkeypatch, "all", **options)

    shutil.rmtree(folder)
    assert sds.fit("finetune-text", data=frame, run=run, exact=True, **options).metrics == run.metrics
    scored = sds.load(run).transform(frame)
    assert 0.95 < run.metrics["val_top1"] == pytest.approx(accuracy_score(scored.label, scored.prediction))


def test_tabular_says_how_it_reads_each_column_and_scales_a_label(tmp_path, capsys):
    random = np.random.default_rng(0)
    start = datetime.date(2024, 1, 1)
    rows = []
    for n in range(600):
        day = start + datetime.timedelta(int(random.integers(300)))
        size = float(random.normal())
        price = 1e9 + 1000 * size + 3000 * (day.weekday() > 4)
        text = "n/a" if n % 50 == 0 else "unknown" if n == 7 else str(size)
        rows.append((n + 5, f"note {n}", day, text, f"0{n % 3}", n % 4, n % 2 == 0, [size, 1.0], {"a": 1}, None, price))
    columns = ["n", "note", "day", "size", "zip", "shop_id", "open", "v", "m", "e", "price"]
    frame = pd.DataFrame([*rows, (*rows[0][:-1], None)], columns=columns)
    run = sds.fit("tabular", data=frame, label="PRICE", run=tmp_path, epochs=15, batch_size=64)
    said = capsys.readouterr().err.splitlines()
    assert said[:5] == [
        "Read as numbers: size (1 other value, such as 'unknown', taken as missing), v.",
        "Read as categories: open, shop_id, zip.",
        "Read as dates: day.",
        "Passed over: e (empty), m (of the type struct<a: int64>), n (a row's key), "
        "note (nearly every value is different).",
        "Left out 1 row with no price.",
    ]
    assert run.metrics["val_rmse"] < 400  # The weekend alone is worth 1,350.
    assert "Predicted against true values" in (tmp_path / "report.html").read_text()

    first = frame[:20][["day", "size", "zip", "shop_id", "open", "v"]]
    in_other_types = first.astype({"day": str, "shop_id": float})
    assert list(run.transform(in_other_types).prediction) == list(run.transform(first).prediction)
    nothing = pd.DataFrame([dict.fromkeys(first.columns) | {"zip": "new"}])
    assert run.transform(nothing).prediction[0] == pytest.approx(1e9, abs=10_000)


def test_auc_is_refused_where_one_class_validates(tmp_path):
    frame = pd.DataFrame({"x": n / 2, "label": n > 20} for n in range(30))
    options = {"data": frame, "val_data": frame[frame.label], "run": tmp_path, "epochs": 1}
    with pytest.raises(sds.UsageError, match="val_auc needs two classes"):
        sds.fit("tabular", best="auc", **options)
