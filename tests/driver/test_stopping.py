"""Budgets, interrupts, a full disk and a change of room, on plain processes."""

import contextlib
import dataclasses
import os
import shutil
import signal
import threading

import pytest

import sparkdl_sync as sds
from sparkdl_sync.cluster.launch.launcher import local_resources
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.config.sweep import cases
from sparkdl_sync.driver.sweeping import sweep
from sparkdl_sync.driver.training import train
from sparkdl_sync.storage import locate
from tests.forking import ForkedLauncher
from tests.support import ENDLESS, ROOT, command, status_of, train_locally, wait_until, weights_of


class Elastic(ForkedLauncher):
    """Starts with one worker and then has room for two, each of which holds a stand-in GPU."""

    def room(self):
        return 2

    def regroup(self):
        self.workers = 2
        self._resources = [dataclasses.replace(a, gpus=(f"GPU-{a.rank_info.rank}",)) for a in local_resources(2, "cpu")]


def test_a_gang_grows_at_a_checkpoint_and_stops_at_its_quota_without_losing_a_step(dataset, tmp_path):
    config = resolve("small-images", ENDLESS | {"budget.gpu_hours": 0.002})
    with pytest.raises(sds.RunStoppedError, match=r"budget\.gpu_hours=0\.002 is spent") as caught:
        train(config, locate(dataset), locate(tmp_path), 2, lambda _: contextlib.nullcontext(Elastic(1, "cpu")), 1)
    status = status_of(tmp_path)
    assert (status["state"], status["attempts"], len(status["workers"])) == ("stopped", 2, 2)
    assert status["gpu_hours"] >= 0.002
    assert f"with a checkpoint of step {status['step']:,}." in str(caught.value)
    assert sds.load(tmp_path).history["step"].tolist() == list(range(1, status["step"] + 1))


def test_a_spent_time_budget_still_allows_a_step_and_the_same_call_finishes_alike(
    dataset, exact_settings, exact_run, tmp_path
):
    with pytest.raises(sds.RunStoppedError, match=r"budget\.time=0\.001 s is spent"):
        train_locally(dataset, tmp_path, 1, **exact_settings, budget={"time": "0.001s"})
    assert (status_of(tmp_path)["state"], status_of(tmp_path)["step"]) == ("stopped", 1)
    assert weights_of(train_locally(dataset, tmp_path, 1, **exact_settings, budget={"time": "2h"})) == weights_of(
        exact_run
    )


def test_a_budget_that_is_shorter_than_a_validation_gets_past_it(dataset, tmp_path):
    for step in (1, 2):
        with pytest.raises(sds.RunStoppedError):
            train_locally(dataset, tmp_path, 1, epochs=3, batch_size=224, budget={"time": 0.001})
        assert status_of(tmp_path)["step"] == step


def test_ctrl_c_checkpoints_and_is_then_an_ordinary_interrupt(dataset, tmp_path):
    def press():
        wait_until(lambda: status_of(tmp_path).get("step"))
        os.kill(os.getpid(), signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt, match="SIGINT"):
        train_locally(dataset, tmp_path, 1, **ENDLESS)
    assert (tmp_path / "checkpoints" / f"step-{status_of(tmp_path)['step']:09d}.json").exists()
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_sweep_uses_room_that_comes_late_and_ctrl_c_checkpoints_each_run_that_has_begun(dataset, tmp_path):
    runs = [tmp_path / f"mixup={value}" / "seed-0" for value in (0, 1)]

    def press():
        try:
            wait_until(lambda: all(status_of(run).get("step") for run in runs))
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    grid = cases("small-images", ENDLESS, ["mixup=0,1,2"], 1)
    rows, error = sweep(
        grid, locate(dataset), locate(tmp_path), 1, 2, lambda _: contextlib.nullcontext(Elastic(1, "cpu"))
    )
    assert ([row.states for row in rows], type(error)) == ([["stopped"], ["stopped"], ["waiting"]], KeyboardInterrupt)
    for run in runs:
        assert (run / "checkpoints" / f"step-{status_of(run)['step']:09d}.json").exists()


def test_a_full_disk_is_named_and_loses_nothing_that_was_written(dataset, exact_settings, exact_run, tmp_path):
    run = shutil.copytree(exact_run.path, tmp_path / "run")
    for file in [*(run / "checkpoints").glob("*18.*"), *(run / "model").iterdir()]:
        file.unlink()
    (run / "status.json").write_text((run / "status.json").read_text().replace("succeeded", "running"))
    before = {file: file.read_bytes() for file in (run / "checkpoints").iterdir()}
    limited = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (100_000,) * 2); from tests.support import *; "
    done = command(
        "-c", f"{limited}train_locally(*sys.argv[1:], 1, **{exact_settings})", dataset, run, program="python", cwd=ROOT
    )
    assert "A disk or quota is full" in done.stderr
    assert (status_of(run)["state"], status_of(run)["attempts"]) == ("failed", 2)
    assert {file: file.read_bytes() for file in (run / "checkpoints").iterdir()} == before
