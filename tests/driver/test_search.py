"""A search gives the same table however its trials are run."""

import json
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkdl_sync as sds
from sparkdl_sync.api import fitting
from sparkdl_sync.cli import main
from sparkdl_sync.config import space as spaces
from sparkdl_sync.errors import WorkerError
from sparkdl_sync.schedule import proposals
from tests.driver.test_earlier_runs import rows
from tests.forking import ForkedLauncher
from tests.support import plain_processes, weights_of

pytestmark = pytest.mark.usefixtures("without_spark")
SPACE = {"lr.base": (1e-4, 0.05, "log"), "tabular.width": [8, 32]}


@pytest.fixture(autouse=True)
def _plain_gangs(monkeypatch):
    monkeypatch.setattr(ForkedLauncher, "room", lambda self: self.workers, raising=False)
    monkeypatch.setattr("sparkdl_sync.api.searches.on_spark", lambda master: plain_processes)


def search(out, **options):
    options = {"space": SPACE, "trials": 10, "epochs": 8, "exact": True, "best": "val_loss", "parallel": 1} | options
    return sds.search("tabular", data=rows(0, 500), features=["x", "shop"], label="y", out=out, **options)


def test_the_table_and_the_winner_depend_on_neither_parallel_nor_kills(tmp_path):
    alone = search(tmp_path / "alone")
    assert list(alone.table.trial) == list(range(10))
    assert set(alone.table.state) == {"succeeded", "pruned"}
    assert alone.table.epochs_done[alone.table.state == "pruned"].max() <= 4
    assert alone.best.metrics["val_loss"] == alone.table.val_loss.min()
    assert sds.latest(tmp_path / "alone").path == alone.best.path
    assert len(list((tmp_path / "alone").rglob("_manifest.json"))) == 1
    assert "pruned" in (tmp_path / "alone/sweep.html").read_text()

    train = fitting.train

    def dying(config, dataset, run, *others):
        if run.name == "trial-002":
            train(config.model_copy(update={"max_steps": 8}), dataset, run, *others)
            status = (run / "status.json").read_json()
            (run / "status.json").write_json(status | {"state": "running"})
            raise WorkerError("The driver was killed here.")
        return train(config, dataset, run, *others)

    with mock.patch.object(fitting, "train", dying), pytest.raises(WorkerError):
        search(tmp_path / "killed", parallel=3)
    assert sds.latest(tmp_path / "killed") is None
    resumed = search(tmp_path / "killed", parallel=2)
    assert resumed.table.equals(alone.table)
    assert (resumed.settings, weights_of(resumed.best)) == (alone.settings, weights_of(alone.best))
    with pytest.raises(sds.UsageError, match="holds a search with other epochs"):
        search(tmp_path / "killed", epochs=9)


def test_a_diverged_trial_is_the_worst_and_a_model_of_ones_own_comes_back(tmp_path):
    def make():
        return torch.nn.Linear(1, 1)

    given = {"data": rows(0, 300), "features": ["x"], "label": "amount", "optimizer": "sgd", "epochs": 3}
    found = sds.search(make, out=tmp_path, space={"lr": [1e12, 0.05]}, trials=2, **given)
    assert dict(zip(found.table.lr, found.table.state, strict=True)) == {1e12: "diverged", 0.05: "succeeded"}
    assert found.best.model.weight.item() > 0


def test_the_command_line_searches_a_table(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    rows(0, 300).drop(columns="amount").to_csv(tmp_path / "rows.csv", index=False)
    words = ["sweep", "tabular", "--data", tmp_path / "rows.csv", "--out", tmp_path / "out", "--trials", 2, "--json"]
    assert main([*map(str, words), "--vary", "tabular.dropout=0:0.5", "data.label_column=y", "epochs=1"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [0 < trial["tabular.dropout"] < 0.5 for trial in result["trials"]] == [True, True]
    assert sds.load(result["best"]).classes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {}}, "space is empty"),
        ({"space": {"lr.bsae": [1]}}, "lr.base"),
        ({"space": {"lr.base": (0, 1, "log")}}, "starts above 0"),
        ({"space": {"batch_size": (64, 128, 256)}}, "list of choices"),
        ({"space": {"batch_size": (64, 256)}}, "list"),
        ({"space": {"epochs": [1, 2]}}, "both searched and set"),
        ({"space": {"split.fraction": [0.1, 0.2]}}, "all the trials share it"),
        ({"trials": 0}, "trials is 0"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(sds.UsageError, match=message):
        search(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@given(st.integers(0, 2**40), st.lists(st.floats(0, 1) | st.just(math.inf), max_size=8))
@settings(max_examples=15)
def test_a_proposal_lies_in_its_space_and_is_a_function_of_what_came_before(seed, values):
    space = spaces.space_of({"lr.base": (1e-4, 1, "log"), "tabular": {"depth": (1, 3)}, "ema": [None, 0.9]})
    results = [proposals.Result(value, []) for value in values]
    earlier = []
    for number in range(len(values) + 1):
        earlier.append(proposals.next_values(space, seed, earlier, results[:number]))
    last = earlier.pop()
    assert last == proposals.next_values(space, seed, earlier, results)
    assert (1e-4 <= last["lr.base"] <= 1, last["tabular.depth"] in (1, 2, 3), last in earlier) == (True, True, False)
