"""The scheduled job of deploy/schedulers, night after night on HDFS."""

import json
import os
import signal
import subprocess

import pandas as pd

import sparkdl_sync as sds
from sparkdl_sync.runs.folder import RunFolder
from tests.driver.test_earlier_runs import rows, shuffled
from tests.support import ROOT, command, status_of, user_environment, wait_until


def test_five_nights(home):
    source, folder = home / "sales", home / "nightly"
    runs = folder / "runs"
    variables = user_environment(SOURCE=str(source), FOLDER=str(folder), LABEL="y", SETTINGS="--workers 1 epochs=12")

    def arrives(name, frame):
        (source / f"{name}.csv").write(frame.drop(columns="amount").to_csv(index=False).encode())

    def start(date):
        line = [ROOT / "deploy/schedulers/nightly.sh", date]
        return subprocess.Popen(line, env=variables, stderr=subprocess.PIPE, text=True, start_new_session=True)

    def night(date, code=0):
        job = start(date)
        messages = job.communicate()[1]
        assert job.returncode == code, messages
        return messages

    def version():
        return (folder / "data/_manifest.json").read_json()["version"]

    arrives("1", rows(1, 3000))
    assert "No earlier run" in night("2026-01-01")

    arrives("2", rows(2, shops="abcd"))
    assert "adds 1,500 rows" in night("2026-01-02")
    assert sds.latest(str(runs)).vocabulary["shop"][-1] == "d"

    assert "It is no worse" in night("2026-01-03")
    assert version() == 2

    arrives("1", shuffled(rows(1, 3000), "y"))
    arrives("2", shuffled(rows(2, shops="abcd"), "y"))
    assert "require.no_worse_than" in night("2026-01-04", 3)
    assert sds.latest(str(runs)).path == str(runs / "2026-01-03")

    arrives("1", rows(1, 3000))
    arrives("2", pd.concat([rows(2, shops="abcd"), rows(5)]))
    last = RunFolder(runs / "2026-01-05")
    with start("2026-01-05") as job:
        wait_until(
            lambda: job.poll() is not None or any(".json" in each.name for each in (last.root / "checkpoints").list())
        )
        os.killpg(job.pid, signal.SIGKILL)
    assert status_of(last.root)["state"] == "running"
    night("2026-01-05")
    assert (last.config().init_from, status_of(last.root)["attempts"], version()) == (str(runs / "2026-01-03"), 2, 4)

    listed = json.loads(command("runs", runs, "--json").stdout)["runs"]
    assert [run["state"] for run in listed] == ["succeeded", "failed", "succeeded", "succeeded", "succeeded"]
    assert listed[0]["metrics"]["val_top1"] > 0.85
    assert [bool((runs / f"2026-01-0{day}/checkpoints").list()) for day in range(1, 6)] == [False] * 2 + [True] * 3
    assert len(sds.load(str(runs / "2026-01-01")).transform(rows(0, 5))) == 5
