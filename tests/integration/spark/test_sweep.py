import json
import statistics
from xml.etree import ElementTree

import pytest

import sparkdl_sync as sds
from sparkdl_sync.cli import main
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.storage import locate

pytestmark = pytest.mark.usefixtures("spark")


@pytest.fixture(autouse=True)
def _kept_signals(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)


def test_a_sweep_trains_side_by_side_tabulates_as_the_paper_does_and_is_not_repeated(dataset, tmp_path, capsys):
    cases = {"small <b>": {"batch_size": 32}, "large": {"batch_size": 128}, "wild": {"lr.base": 1e30}}
    (tmp_path / "sweep.yaml").write_text(json.dumps({"base": "small-images", "sweep": {"cases": cases}}))
    words = ["sweep", tmp_path / "sweep.yaml", "epochs=6", "device=cpu", "--data", dataset, "--out", tmp_path / "out"]
    assert main([*map(str, words), "--parallel", "2", "--json"]) == 0
    small, large, wild = json.loads(capsys.readouterr().out)["cases"]
    runs = [sds.load(tmp_path / "out" / case["folder"] / "seed-0") for case in (small, large)]
    assert (small["steps"], large["steps"], wild["states"]) == ([42], [12], ["diverged"])
    assert large["error"] == pytest.approx(statistics.median(1 - runs[1].history["val_top1"].dropna().tail(5)))
    times = [[event["time"] for event in read_events(locate(run) / "events.jsonl")] for run in runs]
    assert max(map(min, times)) < min(map(max, times))
    assert "small &lt;b&gt;" in (tmp_path / "out" / "sweep.html").read_text()
    for plot in ("curves", "batch-size"):
        assert ElementTree.parse(tmp_path / "out" / f"{plot}.svg").findall(".//{*}polyline")

    assert main(list(map(str, words))) == 0
    again = capsys.readouterr()
    assert ("1 diverged" in again.out, "Training" in again.err) == (True, False)


def test_plan_measures_on_a_gang_and_forecasts_every_size(dataset, capsys):
    assert main(["plan", "small-images", "device=cpu", "--data", str(dataset), "--workers", "2", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert [row["workers"] for row in facts["forecasts"]] == [2**power for power in range(11)]
    assert (facts["workers_per_host"], facts["forecasts"][0]["efficiency"]) == (2, 1)
    assert min(facts["images_per_second"], facts["loaded_per_second"], facts["bytes_per_step"]) > 0
