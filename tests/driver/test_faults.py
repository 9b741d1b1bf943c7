"""One run through every kind of fault, on executors that are processes of their own."""

import contextlib
import json
import os
import re

import sparkdl_sync as sds
from benchmarks.faults import Victim
from tests.support import ENDLESS, command, train_locally, wait_until, weights_of, words_of


def test_no_fault_and_no_change_of_workers_changes_the_weights_or_the_history(dataset, tmp_path):
    words, run = ["small-images", "--data", dataset, *words_of(ENDLESS)], tmp_path / "run"
    victim, shared_memory = Victim(words, run, tmp_path / "log"), set(os.listdir("/dev/shm"))

    def survives(fault, *arguments):
        attempts, said = victim.status()["attempts"], len(victim.log.read_text())
        fault(*arguments)
        victim.wait_for_step(attempts)
        return victim.log.read_text()[said:]

    def is_settled(workers):
        return len(victim.status()["workers"]) == workers and victim.status()["step"] > 30

    victim.start(2, "--master", "local-cluster[2,1,1024]")
    with contextlib.closing(victim):
        victim.wait_for_step(0)
        victim.wait_for(lambda: is_settled(2))
        assert command("train", *words, "--run", run).returncode == 4
        assert "Worker 1 on 127.0.0.1 was killed by SIGKILL" in survives(victim.kill_worker, 1)
        assert re.search(r"(?s)\(rank 1\) was frozen.*loop\.py.* in run", survives(victim.freeze_worker, 1))
        survives(victim.kill_during_checkpoint)
        assert "is damaged, and is passed over" in survives(victim.corrupt_newest_checkpoint)
        assert "was lost with its task, its executor" in survives(victim.kill_executor, 0)
        victim.wait_for(lambda: is_settled(2))
        victim.kill_driver()
        assert victim.survivors(30) == []
        assert "its driver has gone" in command("status", run).stdout

        assert "3 workers joined" in survives(victim.start, 3)
        assert json.loads(command("stop", run, "--json").stdout)["state"] == "stopped"
        assert victim.driver.wait(60) == 75
        stopped_at = victim.status()["step"]

        assert f"Resuming from the checkpoint of step {stopped_at:,}." in survives(victim.start, 1)
        survives(victim.kill_executor, 0)
        assert (victim.terminate(), victim.status()["state"]) == (75, "stopped")
        assert (run / "checkpoints" / f"step-{victim.status()['step']:09d}.json").exists()
        assert victim.survivors(30) == []
    wait_until(lambda: set(os.listdir("/dev/shm")) <= shared_memory)  # Other tests may hold some for a while.

    settings = ENDLESS | {"max_steps": victim.status()["step"] + 3}
    train_locally(dataset, run, 1, **settings)
    undisturbed = train_locally(dataset, tmp_path / "undisturbed", 1, **settings)
    assert weights_of(run) == weights_of(undisturbed)
    assert sds.load(run).history.equals(undisturbed.history)
    assert results_in(run) == results_in(tmp_path / "undisturbed")
    assert not list((run / "checkpoints").glob(".*"))


def results_in(run):
    events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    return [(event["kind"], event["step"]) for event in events if event["kind"] in ("step", "validation")]
