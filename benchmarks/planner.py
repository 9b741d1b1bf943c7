"""The planner's forecast of a run's time against the run, for two workers: on one host, and across two slow links."""

from __future__ import annotations

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import sparkdl_sync as sds
from benchmarks.speed.contest import garment_files, steps_a_second
from benchmarks.speed.slow_network import SETTINGS
from deploy.local_launcher import LocalLauncher
from deploy.namespaces import Network, SpreadLauncher
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.driver import planning
from sparkdl_sync.driver.training import train
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.storage import Location, locate

CASES: list[tuple[int | None, dict[str, Any]]] = [
    (None, {"epochs": 8}),
    (20, {"epochs": 2}),
    (500, SETTINGS | {"max_steps": 30}),
]


def compare(data: Location, mbit: int | None, settings: dict[str, Any]) -> dict[str, Any]:
    """The planner measures one host, and is only told of the link."""
    config = resolve("small-images", settings | {"device": "cpu"})
    given = planning.Given(bits_a_second=mbit and mbit * 1e6, workers_a_host=1 if mbit else 2)
    launcher = LocalLauncher(2, "cpu")
    forecast = planning.model_of(config, data, given, 2, lambda _: contextlib.nullcontext(launcher)).forecast(2)
    with contextlib.ExitStack() as stack:
        run = locate(stack.enter_context(tempfile.TemporaryDirectory()))
        if mbit:
            network = stack.enter_context(Network())
            network.limit(mbit)
            stack.enter_context(network.on(1))
            launcher = SpreadLauncher(network, [2, 3])
        train(config, data, run, 2, lambda _: contextlib.nullcontext(launcher))
        times = [event["time"] for event in read_events(run / "events.jsonl")]
        step = 1 / steps_a_second(Path(run.path), 2)
    pairs = {"run": (forecast.seconds, times[-1] - times[0]), "step": (forecast.step_seconds, step)}
    return {"mbit": mbit, "model": config.model} | {
        name: {"forecast": ours, "measured": real, "error": ours / real - 1} for name, (ours, real) in pairs.items()
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = locate(sds.prepare(garment_files(Path(folder, "idx"), 12_800), Path(folder, "data")))
        for mbit, settings in CASES:
            print(json.dumps(compare(data, mbit, settings)), flush=True)


if __name__ == "__main__":
    main()
