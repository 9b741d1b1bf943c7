import json
import shutil

import pytest

from sparkdl_sync.errors import UsageError
from sparkdl_sync.report import trackers
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from sparkdl_sync.storage.receipts import Receipt
from tests.strangers import edit, put


def test_tensorboards_logs_of_another_run_of_the_same_name_are_never_replaced(tmp_path):
    first, second = (RunFolder(locate(tmp_path / name / "run")) for name in "ab")
    logs = locate(tmp_path / "logs")

    def folder_for(run):
        return trackers.log_folders([run], logs)[0][1].name

    log = f"events.out.tfevents.1.host{trackers._log_suffix(first)}"
    put(tmp_path / "logs/run", log, "notes.md")
    Receipt(logs / "run", "tfevents").record(log.__eq__)
    assert (folder_for(first), folder_for(second)) == ("run", "run-2")
    edit(tmp_path / "logs/run" / log)
    assert folder_for(first) == "run-2"


def test_mlflow_gets_any_name_once_and_finds_a_run_beyond_its_first_page(exact_run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    runs = [RunFolder(locate(shutil.copytree(exact_run.path, tmp_path / name))) for name in ("""it's "a" 5%""", "b")]
    for time, run in enumerate(runs):
        event = {"time": 1.5 + time, "kind": "step", "step": 1, "recall@10": 0.25, "recall#10": 0.5}
        run.events_file.write(json.dumps(event).encode() + b"\n")
    client = trackers.mlflow_client((tmp_path / "store").as_uri())
    search = client.search_runs
    monkeypatch.setattr(client, "search_runs", lambda *given: search(*given, max_results=1))
    for run in [*runs, *runs]:
        trackers.copy_whole(run, trackers.MlflowCopy(run, client))
    copies = search([client.get_experiment_by_name("sparkdl-sync").experiment_id])
    logged = [{name: value for name, value in copy.data.metrics.items() if "exported" not in name} for copy in copies]
    assert logged == [{"recall_at_10": 0.25, "recall_23_10": 0.5}] * 2
    assert len(client.get_metric_history(copies[0].info.run_id, "recall_at_10")) == 1


def test_an_address_that_mlflow_cannot_use_is_refused(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    with pytest.raises(UsageError, match="Give a server"):
        trackers.mlflow_client("nothing://mlflow")
