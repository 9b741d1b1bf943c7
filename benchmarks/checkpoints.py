"""What default checkpointing costs, against the same training with none.

A cost of a percent hides in the noise between runs, so a third run checkpoints far more often, which
gives the cost of one checkpoint.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import sparkdl_sync as sds
from sparkdl_sync.cluster.spark.session import spark_context
from sparkdl_sync.resources import PACKAGE
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.storage import locate

# 90 MB of weights and momentum. No epoch ends within a run, so only the clock makes checkpoints.
SETTINGS: dict[str, Any] = {"model": "resnet18", "image.size": 128, "batch_size": 64, "device": "cpu"}
INTERVALS = {"none": 1e9, "default": None, "often": 1}


def measure(data: sds.Dataset, run: Path, interval: float | None, seconds: float) -> tuple[float, float]:
    """Steps and checkpoints a second, after the first steps."""
    with contextlib.suppress(sds.RunStoppedError):
        timing: dict[str, Any] = {"checkpoint": {"every_seconds": interval}, "budget": {"time": seconds}}
        sds.fit("small-images", data=data, run=run, workers=2, **SETTINGS | timing)
    events = list(read_events(locate(run) / "events.jsonl"))
    steps = [event for event in events if event["kind"] == "step"][2:-1]
    first = steps[0]
    last = steps[-1]
    written = [e for e in events if e["kind"] == "checkpoint" and first["step"] <= e["step"] < last["step"]]
    elapsed = last["time"] - first["time"]
    return (last["step"] - first["step"]) / elapsed, len(written) / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    taken: dict[str, list[tuple[float, float]]] = {name: [] for name in INTERVALS}
    with tempfile.TemporaryDirectory() as folder, spark_context(slots=2):
        data = sds.prepare(PACKAGE / "sample", Path(folder, "data"))
        for number in range(options.rounds):
            for name, interval in INTERVALS.items():
                taken[name].append(measure(data, Path(folder, f"{name}-{number}"), interval, options.seconds))
    steps, checkpoints = ({name: statistics.median(m[i] for m in taken[name]) for name in taken} for i in (0, 1))
    each = (1 - steps["often"] / steps["none"]) / checkpoints["often"]
    result = {
        "name": "checkpoints",
        "ours": steps["default"],
        "baseline": steps["none"],
        "ratio": steps["default"] / steps["none"],
        "seconds_lost_for_each": each,
        "seconds_between": 1 / checkpoints["default"],
        "cost_from_those": each * checkpoints["default"],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
