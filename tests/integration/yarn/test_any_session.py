"""A notebook's session, and scripts that know nothing of us, on real YARN."""

import json
import os
import signal
import sys

import psutil
import pytest

from tests.driver.test_scripts import plain_weights
from tests.integration.yarn.jobs import jvm_above, submitted
from tests.support import ROOT, run_with, status_of, train_locally, wait_until, weights_of

pytestmark = pytest.mark.usefixtures("cluster", "archive")


def test_a_notebook_borrows_gpus_from_no_executors_and_has_its_further_packages(
    home, hdfs_dataset, dataset, exact_settings, tmp_path
):
    settings = exact_settings | {"epochs": 100}
    (tmp_path / "requirements.txt").write_text("cowsay\nnumpy\n")
    arguments = [hdfs_dataset, home / "notebook", json.dumps(settings), "yarn", tmp_path / "requirements.txt"]
    seen = run_with(sys.executable, ROOT / "tests/integration/dynamic/on_demand.py", *arguments, PYTHONPATH=str(ROOT))
    assert len(set(seen.pop("gpus")) - {None}) == 2
    assert seen.pop("attempts") >= 2
    on_driver, on_executor = seen.pop("package")
    assert (on_driver.startswith(sys.prefix), "/requirements/cowsay/" in on_executor) == (False, True)
    assert seen == {"before": 0, "same": True, "private": "true", "jobs": []}
    assert weights_of(home / "notebook/run") == weights_of(train_locally(dataset, tmp_path / "alone", 1, **settings))


def with_a_worker_killed(cluster, run, stored, script, *words):
    line = ["--deploy-mode", "cluster", "run", ROOT / "tests/scripts" / script, "--run", run, "--workers", 2]
    with submitted(*line, "--", *words) as job:
        wait_until(lambda: job.poll() is not None or (stored() and len(status_of(run)["workers"]) == 2), 300)
        assert job.poll() is None, job.communicate()
        worker = status_of(run)["workers"][0]["pid"]
        assert jvm_above(cluster, worker) in psutil.Process(worker).parents()
        os.kill(worker, signal.SIGKILL)
        _, messages = job.communicate()
    assert (job.returncode, status_of(run)["attempts"]) == (0, 2), messages
    return (run / "logs/rank-1.log").read().decode()


def test_a_torchrun_script_goes_on_from_its_snapshot_on_hdfs(cluster, home):
    run = home / "torchrun"
    log = with_a_worker_killed(cluster, run, (run / "work/snapshot.pt").exists, "with_torchrun.py", "--pause-at", 4)
    assert "from step 4" in log
    assert json.loads((run / "work/weights.txt").read())[0] == plain_weights(10)


def test_a_trainer_script_goes_on_from_its_last_checkpoint(cluster, home):
    run = home / "trainer"
    log = with_a_worker_killed(
        cluster, run, (run / "work/out/checkpoint-4/trainer_state.json").exists, "with_trainer.py", 5
    )
    assert "resuming from out/checkpoint-4" in log
    assert (run / "work/final/model.safetensors").exists()
    assert (run / "work/out/checkpoint-8/trainer_state.json").read_json()["global_step"] == 8
