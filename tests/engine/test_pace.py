"""Faster workers take more of a step, and an exact run's weights do not show it."""

import pytest
import torch
from torch import nn

from sparkdl_sync.runs.events import read_events
from sparkdl_sync.storage import locate
from tests.delays import Delayed
from tests.support import weights_of
from tests.tables import fit_locally

SETTINGS = {"exact": True, "epochs": 5, "batch_size": 24, "micro_batch": 2, "checkpoint.every_steps": 4}
PHOTOS = {"image.pipeline": "photo", "image.size": 8, "image.augment": True}


def fit(dataset, run, workers, **settings):
    torch.manual_seed(0)
    layers = [Delayed(), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 3)]
    return fit_locally(nn.Sequential(*layers), dataset, run, workers=workers, **SETTINGS | PHOTOS | settings)


def shares_of(run):
    *_, times = (event for event in read_events(locate(run) / "events.jsonl") if event["kind"] == "times")
    counts = [worker["micro_batches"] for worker in times["workers"]]
    return [count / sum(counts) for count in counts]


@pytest.fixture(scope="module")
def alone(dataset, tmp_path_factory):
    return fit(dataset, tmp_path_factory.mktemp("alone"), 1)


def test_seeded_delays_and_a_kill_leave_the_weights_and_the_statistics_the_same(dataset, alone, tmp_path, monkeypatch):
    monkeypatch.setenv("DELAY_SEED", "1")
    monkeypatch.setenv("KILL_ONCE", str(tmp_path / "killed"))
    run = fit(dataset, tmp_path / "run", 3)
    assert run.status["attempts"] == 2
    assert shares_of(run) != pytest.approx([1 / 3] * 3, abs=0.01)
    assert weights_of(run) == weights_of(alone)
    assert run.history.equals(alone.history)


def test_a_slow_worker_gets_less_over_the_ring_and_with_decoding_processes(dataset, alone, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOW_RANK", "1")
    run = fit(dataset, tmp_path, 2, loader={"processes": 1}, exchange={"shared_memory": False})
    assert shares_of(run)[1] < 0.4
    assert weights_of(run) == weights_of(alone)
    page = (tmp_path / "report.html").read_text()
    assert f"Rank 1 on {run.status['workers'][1]['host']} is slow" in page
    assert f"<td>{shares_of(run)[1]:.0%}</td>" in page


def test_shares_stay_even_on_request(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOW_RANK", "0")
    assert shares_of(fit(dataset, tmp_path, 2, epochs=2, exchange={"follow_pace": False})) == [0.5, 0.5]
