import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkdl_sync.cli import main
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.schedule.forecast import Model, Network, Speeds

# Goyal et al.: 90 epochs took 29 hours on one server of 8 GPUs, and servers had 50 Gbit Ethernet.
PAPER = ["imagenet-1h", "--samples", "1281167", "--network", "50gbit", "--workers-per-host", "8"]
PAPER += ["--images-per-second", str(90 * 1_281_167 / (29 * 3600) / 8)]


@pytest.fixture(autouse=True)
def _kept_signals(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)


def test_the_papers_cluster_takes_about_an_hour_at_about_90_percent(capsys):
    assert main(["plan", *PAPER, "--price", "2", "--deadline", "4h", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    rows = {row["workers"]: row for row in facts["forecasts"]}
    assert facts["bytes_per_step"] == pytest.approx(4 * 25_557_032, rel=0.01)
    assert rows[256]["seconds"] == pytest.approx(3600, rel=0.1)
    assert rows[256]["efficiency"] == pytest.approx(0.9, abs=0.05)
    assert rows[256]["cost"] == pytest.approx(2 * 256 * rows[256]["seconds"] / 3600)
    assert (min(rows), max(rows), rows[1024]["batch_size"], facts["recommended"]["workers"]) == (1, 1024, 32768, 64)


def test_a_slow_network_is_named_and_an_impossible_deadline_is_said(capsys):
    assert main(["plan", *PAPER, "--network", "1gbit", "--deadline", "1h"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert next(line for line in lines if line.startswith("256 ")).endswith("exchange")
    assert lines[-1] == "At batch_size=8192, no number of workers meets the deadline."


def model(bits=1e9, load=0.0, **changes):
    config = resolve("imagenet-1h", {"epochs": 1, "batch_size": 1024} | changes)
    return Model(config, 10_240, 0, Speeds(0.1, load, 0.03, [(0, 10**7)]), Network(bits, 0, 1, 1e18))


def test_a_step_takes_its_turns_and_a_rings_time():
    # 32 micro-batches on 5 workers take 7 turns. A frame of 1,538 bytes carries 1,448.
    assert model().forecast(5).step_seconds == pytest.approx(0.7 + 2 * 4 / 5 * 8e7 / 1e9 * 1538 / 1448)
    assert (model(load=0.3).forecast(1).bottleneck, model(load=0.3).forecast(1).seconds) == (
        "loading",
        pytest.approx(96),
    )


@settings(max_examples=30)
@given(st.floats(1e7, 1e11), st.floats(1, 40), st.floats(0.005, 0.1))
def test_a_recommendation_keeps_its_limits_and_nothing_cheaper_does(bits, deadline, hours):
    chosen, all_sizes = model(bits).recommend(deadline, hours), map(model(bits).forecast, range(1, 33))
    fitting = [f.worker_hours for f in all_sizes if f.seconds <= deadline and f.worker_hours <= hours]
    assert (chosen and chosen.worker_hours) == min(fitting, default=None)
