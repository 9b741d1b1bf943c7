"""Real faults, done to a train command on Spark.

The tests share one run, and a driver for as long as it suits the next test. The last ones compare that run, after all
the faults that it has been through, with one that nothing disturbed.
"""

import json
import os
import re

import psutil
import pytest

import sparkdl_sync as sds
from benchmarks.faults import Victim
from tests.spark_ports import assert_private, jvms_under
from tests.support import ENDLESS, command, status_of, train_locally, wait_until, weights_of, words_of

TWO_EXECUTORS = (2, "--master", "local-cluster[2,1,1024]")


class SharedRun(Victim):
    """A victim that starts a driver only where the one that is running does not suit."""

    def __init__(self, dataset, folder):
        self.words = ["small-images", "--data", dataset, *words_of(ENDLESS)]
        super().__init__(self.words, folder / "run", folder / "log")
        self.log.touch()
        self.shared_memory_before = set(os.listdir("/dev/shm"))
        self._options = None

    def start(self, *options):
        self.close()
        self._options = options
        super().start(*options)

    def close(self):
        if self._options:
            super().close()

    def train_on(self, workers, *options):
        """Wait until so many workers are training, with a few checkpoints behind them."""
        if self._options != (workers, *options) or self.driver.poll() is not None:
            self.survives(self.start, workers, *options)
        self.wait_for(lambda: len(self.status()["workers"]) == workers and self.status()["step"] > 30)

    def survives(self, fault, *arguments):
        """Do a fault, wait until a later attempt has taken a step, and give what the driver has said since."""
        attempts = self.status()["attempts"]
        said_before = len(self.log.read_text())
        fault(*arguments)
        self.wait_for_step(attempts)
        return self.log.read_text()[said_before:]


@pytest.fixture(scope="module")
def victim(dataset, tmp_path_factory):
    shared = SharedRun(dataset, tmp_path_factory.mktemp("faults"))
    yield shared
    shared.close()


def test_a_second_driver_is_refused(victim):
    victim.train_on(*TWO_EXECUTORS)
    assert command("train", *victim.words, "--run", victim.run).returncode == 4


def test_no_port_of_the_driver_its_embedded_daemons_or_its_executors_serves_a_stranger(victim):
    victim.train_on(*TWO_EXECUTORS)
    jvms = jvms_under(psutil.Process(victim.driver.pid))
    assert len(jvms) == 3
    for jvm in jvms:
        assert_private(jvm)


def test_a_killed_worker_is_named_and_replaced(victim):
    victim.train_on(*TWO_EXECUTORS)
    assert "Worker 1 on 127.0.0.1 was killed by SIGKILL" in victim.survives(victim.kill_worker, 1)


def test_a_frozen_worker_is_replaced_and_its_stack_is_shown(victim):
    victim.train_on(*TWO_EXECUTORS)
    assert re.search(r"(?s)\(rank 1\) was frozen.*loop\.py.* in run", victim.survives(victim.freeze_worker, 1))


def test_a_run_survives_a_kill_in_the_middle_of_a_checkpoint(victim):
    victim.train_on(*TWO_EXECUTORS)
    assert "Launching again from step" in victim.survives(victim.kill_during_checkpoint)


def test_a_corrupt_checkpoint_is_passed_over(victim):
    victim.train_on(*TWO_EXECUTORS)
    assert "is damaged, and is passed over" in victim.survives(victim.corrupt_newest_checkpoint)


def test_a_run_survives_a_lost_executor_and_returns_to_its_size(victim):
    victim.train_on(*TWO_EXECUTORS)
    assert "was lost with its task, its executor" in victim.survives(victim.kill_executor, 0)
    victim.wait_for(lambda: len(victim.status()["workers"]) == 2)


def test_a_killed_driver_leaves_no_process_and_status_says_that_it_has_gone(victim):
    victim.train_on(*TWO_EXECUTORS)
    victim.kill_driver()
    assert victim.survivors(30) == []
    assert "its driver has gone" in command("status", victim.run).stdout


def test_a_run_resumes_on_more_workers(victim):
    assert "3 workers joined" in victim.survives(victim.start, 3)


def test_a_stop_loses_no_step_and_the_run_resumes_on_fewer_workers(victim):
    victim.train_on(3)
    assert json.loads(command("stop", victim.run, "--json").stdout)["state"] == "stopped"
    assert victim.driver.wait(60) == 75
    stopped_at = victim.status()["step"]
    assert f"Resuming from the checkpoint of step {stopped_at:,}." in victim.survives(victim.start, 1)


def test_a_run_survives_the_loss_of_its_own_spark(victim):
    victim.train_on(1)
    assert "Launching again from step" in victim.survives(victim.kill_executor, 0)


def test_sigterm_stops_at_a_checkpoint_and_leaves_no_process(victim):
    victim.train_on(1)
    assert victim.terminate() == 75
    assert victim.status()["state"] == "stopped"
    assert (victim.run / "checkpoints" / f"step-{victim.status()['step']:09d}.json").exists()
    assert victim.survivors(30) == []


@pytest.fixture(scope="module")
def undisturbed(victim, dataset, tmp_path_factory):
    """Finish the shared run a few steps on, and give a run of as many steps that had no fault."""
    victim.close()
    settings = ENDLESS | {"max_steps": status_of(victim.run).get("step", 0) + 3}
    train_locally(dataset, victim.run, 1, **settings)
    folder = tmp_path_factory.mktemp("undisturbed")
    train_locally(dataset, folder, 1, **settings)
    return folder


def test_no_fault_and_no_change_of_workers_changes_the_weights(victim, undisturbed):
    assert weights_of(victim.run) == weights_of(undisturbed)


def test_each_step_and_validation_stands_once_in_the_history(victim, undisturbed):
    assert sds.load(victim.run).history.equals(sds.load(undisturbed).history)
    assert results_in(victim.run) == results_in(undisturbed)


@pytest.mark.usefixtures("undisturbed")
def test_no_partial_checkpoint_and_no_shared_memory_is_left(victim):
    assert not list((victim.run / "checkpoints").glob(".*"))
    # Other tests may hold some for a while.
    wait_until(lambda: set(os.listdir("/dev/shm")) <= victim.shared_memory_before)


def results_in(run):
    events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    return [(event["kind"], event["step"]) for event in events if event["kind"] in ("step", "validation")]
