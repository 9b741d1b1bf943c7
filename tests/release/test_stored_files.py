"""What each pinned release stored opens whole and resumes. The expected values are that release's own."""

import json
import re

import pandas as pd
import pytest
import safetensors.torch
import torch
import yaml

import sparkdl_sync as sds
from sparkdl_sync.api import fitting
from sparkdl_sync.config.schema import flatten
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from tests.release.interface import run_command
from tests.release.releases import RELEASES, pinned_runs, unpacked
from tests.support import plain_processes, stored_rows

FINISHED = ["built-in-finished", "finetune-finished", "own-finished", "lightning-finished"]
HALF_FINISHED = ["built-in-half", "finetune-half", "own-half", "lightning-half"]
ON_TABLES = [
    "table-half",
    *(f"{kind}-{state}" for kind in ("tabular", "text", "step") for state in ("finished", "half")),
]


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "on_spark", lambda master: plain_processes)
    with unpacked(request.param, tmp_path) as files:
        yield files


def output_of(*words):
    code, output = run_command(*words, "--json")
    assert code == 0
    return json.loads(output)


def test_a_dataset_is_described_and_verified_and_holds_its_images(stored):
    described = output_of("inspect", stored.root / "dataset", "--verify")
    for key in ("classes", "skipped", "fingerprint"):
        assert described[key] == stored.results["inspect"][key]
    for split, recorded in stored.results["inspect"]["splits"].items():
        rows = stored_rows(stored.root / "dataset", split)
        assert described["splits"][split]["rows"] == recorded["rows"] == len(rows)
        assert all(row["image"] == (stored.root / "photos" / row["id"]).read_bytes() for row in rows)


@pinned_runs(*FINISHED, *HALF_FINISHED, *ON_TABLES)
def test_a_run_gives_its_status_history_settings_and_report(stored, name):
    recorded = stored.results["runs"][name]
    run = sds.load(stored.run(name))
    for status in (run.status, output_of("status", run.path)):
        assert {key: status[key] for key in recorded["status"]} == recorded["status"]
    assert run.metrics == recorded["status"]["metrics"]

    history = pd.DataFrame(recorded["history"])
    pd.testing.assert_frame_equal(run.history[history.columns].astype(float), history.astype(float))

    written = flatten(yaml.safe_load((stored.run(name) / "config.yaml").read_text()))
    written["model"] = re.sub(r"^custom-\w+", "custom", written["model"])
    settings = flatten(RunFolder(locate(run)).config().model_dump(mode="json"))
    assert {key: settings[key] for key in written} == written

    page = stored.root / "page.html"
    output_of("report", run.path, "--out", page)
    assert all(text in page.read_text() for text in (name, recorded["status"]["state"], "<svg"))
    assert output_of("report", run.path) == {"report": f"{run.path}/report.html"}


@pinned_runs(*FINISHED)
def test_a_finished_run_gives_its_model_and_the_same_predictions(stored, name):
    recorded = stored.results["runs"][name]
    run = sds.load(stored.run(name))
    weights = safetensors.torch.load_file(stored.run(name) / "model" / "model.safetensors")
    torch.testing.assert_close(run.model.state_dict(), weights, atol=0, rtol=0)
    assert run.classes == recorded["classes"]

    images = [(stored.root / "photos" / "val" / file).read_bytes() for file in recorded["predictions"]]
    scores = run.transform(pd.DataFrame({"image": images}))["probability"]
    for score, (label, probability) in zip(scores, recorded["predictions"].values(), strict=True):
        assert max(score) == pytest.approx(probability, abs=1e-4)
        assert score[run.classes.index(label)] == pytest.approx(probability, abs=1e-4)


@pinned_runs(*FINISHED)
def test_repeating_a_finished_runs_call_trains_nothing(stored, name, capsys):
    recorded = stored.results["runs"][name]["status"]
    run = stored.fit_again(name)
    assert (run.status["attempts"], run.metrics) == (recorded["attempts"], recorded["metrics"])
    assert "already finished" in capsys.readouterr().err


@pinned_runs(*HALF_FINISHED)
def test_a_half_finished_run_resumes_to_the_releases_weights(stored, name):
    stored.assert_resumes_as_the_release_did(name)


@pinned_runs("own-half")
@pytest.mark.parametrize("change", [{"loss": torch.nn.MultiMarginLoss()}, {"transform": torch.nn.Identity()}])
def test_a_half_finished_run_refuses_other_parts_before_and_after_it_trains_on(stored, name, change):
    for steps in (3, 4):
        with pytest.raises(sds.UsageError, match=r"(?s)holds a run with.*(loss|transform)"):
            stored.fit_again(name, **change)
        assert stored.fit_again(name, max_steps=steps).status["step"] == steps


def test_a_sweep_is_tabulated_again_without_training(stored):
    words = stored.program.sweep_words(stored.results["weights"], stored.root / "dataset", stored.root / "sweep")
    recorded = stored.results["sweep"]["cases"]
    assert [case["states"] for case in recorded] == [["succeeded"], ["diverged"]]
    for case, before in zip(output_of(*words)["cases"], recorded, strict=True):
        assert {key: case[key] for key in before} == before
        assert sds.load(next((stored.root / "sweep" / case["folder"]).iterdir())).status["attempts"] == 1


@pytest.mark.parametrize(("change", "code"), [("max_steps=null", 0), ("seed=4", 2), ("require.val_count=1000", 3)])
def test_train_on_a_finished_run_gives_the_documented_exit_code(stored, change, code):
    recipe, settings = stored.program.calls(stored.results["weights"])["built-in-finished"]
    pairs = [f"{name}={value}" for name, value in settings.items()]
    places = ["--data", stored.root / "dataset", "--run", stored.run("built-in-finished")]
    assert run_command("train", recipe, *pairs, change, *places)[0] == code


@pinned_runs("tabular-finished")
def test_a_model_that_stored_no_spelling_takes_that_of_the_file_that_it_scores(stored, name):
    run = sds.load(stored.run(name))
    same = {"pair": [[0.0, 0.5]] * 3, "shop": "shop 1"}
    clean = pd.DataFrame({"size": [-1234, 0.5, -0.25], "day": ["2024-02-01", "2024-01-25", "2024-01-02"], **same})
    german = pd.DataFrame({"size": ["-1.234", "0,5", "-0,25"], "day": ["1.2.2024", "25.1.2024", "2.1.2024"], **same})
    expected = run.transform(clean).probability
    assert list(map(list, run.transform(german).probability)) == list(map(list, expected))
