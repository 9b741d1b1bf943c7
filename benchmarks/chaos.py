"""Does seeded random faults to one run, and compares its weights with an undisturbed run's."""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import sparkdl_sync as sds
from benchmarks.faults import Victim
from sparkdl_sync.resources import PACKAGE
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.storage import locate

SETTINGS = {"exact": "true", "device": "cpu", "epochs": 10_000, "batch_size": 96, "checkpoint.every_seconds": 1}
FAULTS = ("kill worker", "freeze worker", "kill task", "kill executor", "kill driver", "tear checkpoint", "corrupt")


def inflict(victim: Victim, fault: str, chance: random.Random) -> float:
    """Give the time at which it struck."""
    rank = chance.randrange(3)
    {
        "kill worker": lambda: victim.kill_worker(rank),
        "freeze worker": lambda: victim.freeze_worker(rank),
        "kill task": lambda: victim.kill_task(rank),
        "kill executor": lambda: victim.kill_executor(rank),
        "kill driver": victim.kill_driver,
        "tear checkpoint": victim.kill_during_checkpoint,
        "corrupt": victim.corrupt_newest_checkpoint,
    }[fault]()
    struck = time.monotonic()
    if fault == "kill driver":
        victim.start(chance.randint(1, 3))
    return struck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--master", default="local[3]")
    options = parser.parse_args()
    chance = random.Random(options.seed)
    seconds: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = sds.prepare(PACKAGE / "sample", folder / "data")
        words = ["small-images", "--data", data.path, "--master", options.master]
        victim = Victim([*words, *(f"{k}={v}" for k, v in SETTINGS.items())], folder / "run", folder / "log")
        victim.start(2)
        with contextlib.closing(victim):
            victim.wait_for(lambda: list((victim.run / "checkpoints").glob("*.json")))
            for number in range(options.faults):
                time.sleep(chance.uniform(0, 2))
                fault = chance.choice(FAULTS)
                attempts = victim.status()["attempts"]
                struck = inflict(victim, fault, chance)
                victim.wait_for_step(attempts)
                seconds.setdefault(fault, []).append(time.monotonic() - struck)
                print(f"{number + 1}: {fault}; a step followed in {seconds[fault][-1]:.1f} s", flush=True)
            victim.terminate()
            survivors = victim.survivors(10)
        last = victim.status()["step"] + 10
        settings = SETTINGS | {"max_steps": last}
        for run in ("run", "undisturbed"):
            sds.fit("small-images", data=data, run=folder / run, workers=2, **settings)  # type: ignore[arg-type]
        weights = {(folder / run / "model" / "model.safetensors").read_bytes() for run in ("run", "undisturbed")}
        steps = [e["step"] for e in read_events(locate(victim.run) / "events.jsonl") if e["kind"] == "step"]
    result = {
        "faults": options.faults,
        "steps": last,
        "identical_weights": len(weights) == 1,
        "each_step_once": steps == list(range(1, last + 1)),
        "processes_left": len(survivors),
        "median_seconds": round(statistics.median(each for times in seconds.values() for each in times), 1),
        "by_fault": {fault: [len(times), round(statistics.median(times), 1)] for fault, times in seconds.items()},
    }
    print(json.dumps(result))
    raise SystemExit(not (result["identical_weights"] and result["each_step_once"] and not survivors))


if __name__ == "__main__":
    main()
