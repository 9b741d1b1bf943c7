"""Trackers that follow a run while it trains."""

import socket

import pytest

import sparkdl_sync as sds
from sparkdl_sync.report import trackers, tracking
from tests.driver.test_earlier_runs import rows

pytestmark = pytest.mark.usefixtures("without_spark")


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr(tracking, "_ROUND_SECONDS", 0.05)


def fit(run, **settings):
    return sds.fit(
        "tabular", data=rows(0, 400), features=["x"], label="y", run=run, batch_size=64, epochs=3, **settings
    )


def test_mlflow_has_each_step_once_across_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    fit(tmp_path / "run", max_steps=5)
    fit(tmp_path / "run", max_steps=11, track="mlflow")
    run = fit(tmp_path / "run", track="mlflow")
    client = trackers.mlflow_client(None)
    (copy,) = client.search_runs([client.get_experiment_by_name("sparkdl-sync").experiment_id])
    logged = [(each.step, each.value) for each in client.get_metric_history(copy.info.run_id, "train_loss")]
    assert sorted(logged) == list(zip(run.history.step, run.history.train_loss, strict=True))
    assert (copy.info.status, copy.data.params["epochs"]) == ("FINISHED", "3")
    assert copy.data.metrics["exported_val_loss"] == run.metrics["val_loss"]


def test_a_tracker_that_never_answers_neither_fails_nor_holds_a_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tracking, "_LAST_SECONDS", 0.2)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert fit(tmp_path / "run", track="mlflow").status["state"] == "succeeded"
    assert "mlflow lacks part of this run" in capsys.readouterr().err
