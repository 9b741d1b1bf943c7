"""Tonight's model from last night's: `latest`, the gate, `runs` and `clean`."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import sparkdl_sync as sds
from sparkdl_sync.cli import main
from sparkdl_sync.engine.task import Metric
from sparkdl_sync.runs import lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.serving.comparison import verdict_of
from sparkdl_sync.storage import locate
from tests.support import weights_of

pytestmark = pytest.mark.usefixtures("without_spark")
QUICK = {"epochs": 4, "batch_size": 64}


@pytest.fixture(autouse=True)
def _no_handlers(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)


def rows(seed, count=1500, shops="abc", classes=("high", "low")):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": random.normal(size=count), "shop": random.choice(list(shops), count)})
    amount = frame.x + 2 * (frame.shop == "b") + random.normal(0, 0.3, count)
    return frame.assign(amount=amount, y=pd.qcut(amount, len(classes), labels=classes).astype(str))


def night(folder, name, frame, label="y", **settings):
    last = sds.latest(folder)
    settings = QUICK | {"init_from": last, "require": {"no_worse_than": last}} | settings
    return sds.fit("tabular", data=frame, features=["x", "shop"], label=label, run=folder / name, **settings)


def shuffled(frame, label):
    return frame.assign(**{label: frame[label].sample(frac=1, random_state=0).to_numpy()})


def test_latest_is_the_newest_that_passed_and_a_retry_keeps_what_it_meant(tmp_path, capsys):
    runs = tmp_path / "runs"
    assert sds.latest(runs) is None
    first = night(runs, "z", rows(0))
    assert "init_from is None, so this one starts anew" in capsys.readouterr().err
    second = night(runs, "b", rows(1), max_steps=50)
    with pytest.raises(sds.RequirementError):
        night(runs, "c", rows(2), require={"val_top1": 1.0})
    assert sds.latest(runs).path == second.path
    third = night(runs, "a", rows(3))
    again = night(runs, "b", rows(1))
    assert [RunFolder(locate(run)).config().init_from for run in (again, third)] == [first.path, second.path]
    assert again.status["step"] > 50
    assert sds.latest(runs).path == third.path
    before = weights_of(first)
    assert weights_of(night(runs, "z", rows(0))) == before


@pytest.mark.parametrize("label", ["y", "amount"])
def test_the_gate_passes_an_equal_model_and_stops_one_that_learned_corrupt_labels(tmp_path, label, capsys):
    first = night(tmp_path, "1", rows(0), label)
    tonight = rows(1, 1000, shops="dcba")
    with pytest.raises(sds.RequirementError, match="no_worse_than") as failure:
        night(tmp_path, "2", shuffled(rows(2), label), label, val_data=tonight, init_from=None)
    assert (sds.latest(tmp_path).path, (tmp_path / "2/model").exists()) == (first.path, False)
    if label == "amount":
        theirs = metrics.mean_squared_error(tonight.amount, first.transform(tonight).prediction)
    else:
        theirs = metrics.log_loss(tonight.y, np.stack(first.transform(tonight).probability), labels=first.classes)
    said = float(str(failure.value).split(f"{first.path} has ")[1].split()[0])
    assert said == pytest.approx(theirs, rel=2e-3)
    with pytest.raises(sds.RequirementError, match="no_worse_than"):
        night(tmp_path, "3", shuffled(rows(2), label), label)
    assert night(tmp_path, "4", rows(3, shops="dcba"), label).path == sds.latest(tmp_path).path
    assert "It is no worse" in capsys.readouterr().err


def test_the_earlier_model_is_wrong_on_a_class_that_it_lacks(tmp_path, capsys):
    first = night(tmp_path, "1", rows(0))
    frame = rows(1)
    frame = frame.assign(y=frame.y.where(frame.x > -1.5, "awful"))
    run = night(tmp_path, "2", frame, val_data=frame)
    assert "awful" in run.classes
    assert (
        f"has {(first.transform(frame).prediction == frame.y).mean():.4g} on the same 1,500 rows"
        in capsys.readouterr().err
    )


def test_the_gate_compares_models_of_ones_own(tmp_path):
    def fit(name, **settings):
        model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
        gate = {"no_worse_than": sds.latest(tmp_path)}
        return sds.fit(model, data=rows(0), features=["x"], label="y", run=tmp_path / name, require=gate, **settings)

    torch.manual_seed(0)
    fit("1", epochs=5, lr=0.02)
    with pytest.raises(sds.RequirementError, match="no_worse_than"):
        fit("2", epochs=1, lr=1e-6)
    assert fit("3", epochs=6, lr=0.02).path == sds.latest(tmp_path).path


def test_a_model_that_cannot_be_compared_is_refused_before_training(tmp_path):
    night(tmp_path, "1", rows(0))
    with pytest.raises(sds.UsageError, match="predicts something else"):
        night(tmp_path, "2", rows(0), "amount", init_from=None)
    gate = {"no_worse_than": tmp_path / "1"}
    with pytest.raises(sds.UsageError, match="reads shop, which"):
        sds.fit("tabular", data=rows(0), features=["x"], label="y", run=tmp_path / "3", require=gate)


def test_an_equally_good_model_fails_about_once_in_a_hundred_and_a_worse_one_nearly_always():
    random = np.random.default_rng(0)

    def passes(shortfall):
        losses = random.exponential(size=(20, 50, 2)).mean(1) + np.array([shortfall, 0])
        return verdict_of([losses.mean(0), *losses], Metric("loss"), "other", 1000).has_passed

    assert 0.98 <= np.mean([passes(0) for _ in range(2000)]) < 0.998
    assert np.mean([passes(0.25) for _ in range(200)]) < 0.02


def test_min_recall_is_that_of_the_worst_class(tmp_path):
    classes = ("low", "mid", "high")
    held_out = rows(1, 500, classes=classes)
    run = night(tmp_path, "1", rows(0, classes=classes), val_data=held_out, require={"val_min_recall": 0.5})
    recalls = metrics.recall_score(held_out.y, run.transform(held_out).prediction, average=None)
    assert run.metrics["val_min_recall"] == pytest.approx(recalls.min())


def test_runs_are_listed_newest_first_without_spark_or_torch(tmp_path):
    night(tmp_path, "0", rows(0), epochs=1)
    for number in range(1, 30):
        copy = shutil.copytree(tmp_path / "0", tmp_path / "more" / str(number), ignore=shutil.ignore_patterns("*.s*"))
        status = json.loads((copy / "status.json").read_text())
        (copy / "status.json").write_text(json.dumps(status | {"started": status["started"] + number}))
    (tmp_path / "more/7/status.json").write_text("{")
    (tmp_path / "more/loop").symlink_to(tmp_path)
    code = "import sys, sparkdl_sync.cli as c; c.main(sys.argv[1:]); print({'torch', 'pyspark'} & {*sys.modules})"
    lines = subprocess.check_output([sys.executable, "-c", code, "runs", tmp_path, "--json"], text=True).splitlines()
    names = [run["path"].rpartition("/")[2] for run in json.loads(lines[0])["runs"]]
    assert (names, lines[-1]) == ([str(n) for n in reversed(range(30)) if n != 7], "set()")


def as_if_stopped(run, **more):
    (locate(run) / "status.json").write_json(run.status | {"state": "stopped"} | more)


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file() and ".lease" not in str(file)}


def test_clean_frees_old_finished_runs_and_nothing_else(tmp_path, capsys):
    runs = {name: night(tmp_path, name, rows(seed), epochs=1, require={}) for seed, name in enumerate("abcd")}
    as_if_stopped(night(tmp_path, "older", rows(9), max_steps=2, init_from=None, require={}), started=1)
    strangers = [tmp_path / "a/checkpoints/notes.txt", next((tmp_path / "a/.data").glob("table-*")) / "train/mine.csv"]
    for file in strangers:
        file.write_text("mine")
    before = files_in(tmp_path)
    expected = runs["a"].transform(rows(0)).prediction
    capsys.readouterr()
    assert main(["clean", str(tmp_path), "--keep", "1", "--dry-run", "--json"]) == 0
    forecast = json.loads(capsys.readouterr().out)["freed"]
    assert files_in(tmp_path) == before
    with lease.hold(RunFolder(locate(tmp_path / "b")).leases):
        assert main(["clean", str(tmp_path), "--keep", "1"]) == 0
    gone = before - files_in(tmp_path)
    assert {tuple(path.split("/")[:2]) for path in gone} == {(a, b) for a in "ac" for b in ("checkpoints", ".data")}
    assert {path.removeprefix(f"{tmp_path}/")[0] for path in forecast} == set("abc")
    assert all(file.exists() for file in strangers)
    assert sds.load(tmp_path / "a").transform(rows(0)).prediction.equals(expected)
    assert weights_of(night(tmp_path, "c", rows(2), epochs=1, require={})) == weights_of(runs["c"])
    assert main(["report", str(tmp_path / "c")]) == 0


def test_clean_keeps_the_version_that_a_stopped_run_elsewhere_needs(tmp_path):
    source = tmp_path / "rows.csv"

    def update(first):
        rows(0)[first : first + 1000].to_csv(source, index=False)
        return sds.prepare(source, tmp_path / "lake/data", label="y", update=True)

    data = update(0)
    settings = {"data": data, "run": tmp_path / "run", "epochs": 2}
    as_if_stopped(sds.fit("tabular", max_steps=2, **settings))
    for first in (100, 200):
        update(first)
    retired = tmp_path / "lake/data/_retired"
    assert main(["clean", str(tmp_path / "lake"), "--keep", "1"]) == 0
    assert {file.name for file in retired.rglob("*.parquet")} == {"part-00000.parquet"}
    run = sds.fit("tabular", **settings)
    assert run.metrics["val_count"] == data.splits["val"]
    assert main(["clean", str(tmp_path / "lake"), "--keep", "1"]) == 0
    assert list(retired.rglob("*.parquet")) == []
    assert main(["inspect", data.path, "--verify"]) == 0
    assert update(300).version == 4


def test_labels_that_turn_a_modest_model_wrong_fail_the_gate(tmp_path):
    def noisy(seed):
        frame = rows(seed, 4000)
        return frame.assign(y=np.where(frame.amount + np.random.default_rng(seed).normal(0, 3, 4000) > -1, "a", "b"))

    night(tmp_path, "1", noisy(0))
    with pytest.raises(sds.RequirementError, match="labels are in doubt"):
        night(tmp_path, "2", noisy(1).replace({"y": {"a": "b", "b": "a"}}))


def test_last_nights_weights_are_not_put_into_a_model_of_another_shape(tmp_path):
    night(tmp_path, "1", rows(0), max_steps=1, patience="none")
    with pytest.raises(sds.UsageError, match=r"has tabular\.depth=2"):
        night(tmp_path, "2", rows(1), tabular={"depth": 1})


def test_a_mended_typo_leaves_no_class_that_would_change_what_recall_means(tmp_path, capsys):
    def update(name, first_label):
        frame = rows(0).drop(columns="amount")
        frame.loc[0, "y"] = first_label
        frame.to_csv(tmp_path / "rows.csv", index=False)
        return sds.prepare(tmp_path / "rows.csv", tmp_path / name, label="y", update=True)

    assert [update("later", label).classes[2:] for label in ("low", "lwo", "low")] == [[], ["lwo"], []]
    run = sds.fit("tabular", data=tmp_path / "later", run=tmp_path / "1", max_steps=1)
    assert run.status["positive"] is not None
    update("later", "high")
    sds.fit("tabular", data=tmp_path / "later", run=tmp_path / "1", max_steps=1)
    assert "This run keeps version 3" in capsys.readouterr().err
    assert [update("first", label).classes for label in ("hihg", "low")] == [["high", "hihg", "low"]] * 2
    with pytest.raises(sds.UsageError, match="still has the class hihg"):
        sds.fit("tabular", data=tmp_path / "first", run=tmp_path / "2", require={"val_recall": 0.5})
