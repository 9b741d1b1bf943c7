import json

import pytest

from sparkdl_sync.cli import main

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


def test_it_says_how_each_size_would_shard_and_recommends_one_that_fits(capsys):
    """ResNet-50 with momentum has 293 MB of state."""
    assert main(["plan", *PAPER[:1], "device_memory_mb=200", *PAPER[1:], "--network", "1gbit", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    one, *_, most = facts["forecasts"]
    assert (one["shard"], round(one["state_mb"]), one["fits"]) == ("none", round(12 * 25_557_032 / 2**20), False)
    assert (most["shard"], most["fits"], most["bottleneck"]) == ("all", True, "exchange")
    assert facts["recommended"]["state_mb"] <= 200
