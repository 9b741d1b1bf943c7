"""Our speed against a peer's. The sides take turns, and the figures are medians. A ratio above 1 is in our favour."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import pkgutil
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BENCHMARKS = {
    "loader": "loader:contest",
    "train": "training:small_images",
    "unequal": "training:unequal",
    "together": "together:contest",
    "tables": "trees:contest",
    "fast-images": "accuracy:contest",
    "train-table": "training:table",
    "train-resnet50": "training:resnet50",
    "train-text": "text:contest",
    "train-chat": "chat:contest",
    "sharded": "sharded:contest",
    "first-step": "preparing:first_step",
    "wide": "preparing:wide",
    "hogwild": "hogwild:contest",
    "scaling": "training:scaling",
    "allreduce": "allreduce:contest",
    "launch": "launch:contest",
    "ingest": "ingest:contest",
    "update": "ingest:update",
    "own-loop": "own_loop:contest",
    "search": "search:contest",
    "predict": "predict:contest",
    "slow-network": "slow_network:contest",
    "tls": "tls:contest",
    "feeding": "feeding:contest",
    "gpu": "gpu:on_gpu",
    "gpu-rehearsal": "gpu:rehearsal",
}
NO_TIME = "There was no time for it."


def measure(
    name: str, rounds: int | None, seconds: float, *, others: bool, on_result: Callable[[Any], None] = lambda _: None
) -> dict[str, Any]:
    """Give a benchmark's result. `on_result` gets the result so far, at the start and after each turn."""
    deadline = time.monotonic() + seconds
    with (
        tempfile.TemporaryDirectory(prefix="sparkdl-benchmark-") as folder,
        pkgutil.resolve_name(f"benchmarks.speed.{BENCHMARKS[name]}")(Path(folder)) as contest,
    ):
        sides = [side for side in contest.sides if others or side in ("ours", *contest.peers)]
        for taken, errors in take_turns(name, contest, sides, rounds or contest.rounds, deadline):
            missed = {side: NO_TIME for side in sides if side not in taken}
            result = _result(name, contest, taken, missed | errors, others=others)
            on_result(result)
    return result


def _result(
    name: str, contest: Any, taken: dict[str, list[float]], errors: dict[str, str], *, others: bool
) -> dict[str, Any]:
    medians = {side: statistics.median(values) for side, values in taken.items()}

    power = 1 if contest.unit.endswith("/s") else -1
    measured_peers = [side for side in contest.peers if side in medians]
    baseline = max(measured_peers, key=lambda side: medians[side] ** power, default="baseline")
    by_round = zip(taken.get("ours", ()), taken.get(baseline, ()), strict=False)
    ratios = [round((ours / theirs) ** power, 3) for ours, theirs in by_round]

    def ratio(ours: str, theirs: str) -> float | None:
        if not {ours, theirs} <= medians.keys():
            return None
        return float(round((medians[ours] / medians[theirs]) ** power, 3))

    return {
        "name": name,
        "ours": medians.get("ours"),
        "baseline": medians.get(baseline),
        "ratio": ratio("ours", baseline),
        "spread": [min(ratios), max(ratios)] if ratios else None,  # of the ratios within each round
        "fastest_peer": baseline,
        "unit": contest.unit,
        "medians": medians,
        "ratios": {f"{ours} / {theirs}": ratio(ours, theirs) for ours, theirs in (contest.pairs if others else ())},
        "rounds": taken,
        "errors": errors,
        "details": contest.details,
    }


def take_turns(
    name: str, contest: Any, sides: list[str], rounds: int, deadline: float
) -> Iterator[tuple[dict[str, list[float]], dict[str, str]]]:
    """Give each side's measurements and errors so far. A side that fails does not cost the others their turns."""
    taken: dict[str, list[float]] = {}
    errors: dict[str, str] = {}
    repeated = [side for side in sides if side not in contest.once]
    turns = sides + [side for number in range(1, rounds) for side in repeated[:: -1 if number % 2 else 1]]
    yield taken, errors
    with contextlib.suppress(KeyboardInterrupt):
        for side in turns:
            if side in errors or time.monotonic() > deadline:
                continue
            try:
                value = contest.sides[side]()
            except Exception as error:
                traceback.print_exc()
                errors[side] = f"{type(error).__name__}: {error}"
            else:
                taken.setdefault(side, []).append(value)
                print(f"{name}: {side}: {value:.4g} {contest.unit}", file=sys.stderr, flush=True)
            yield taken, errors


@contextlib.contextmanager
def output_to_errors() -> Iterator[None]:
    """Peers and their child processes print as they please."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=list(BENCHMARKS))
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--only-baseline", action="store_true", help="leave out the further peers and settings")
    parser.add_argument("--seconds", type=float, default=math.inf, help="begin no measurement after so long")
    options = parser.parse_args()
    sys.path[0] = str(ROOT)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with output_to_errors():
        result = measure(options.name, options.rounds, options.seconds, others=not options.only_baseline)
    print(json.dumps(result) if options.json else "\n".join(table(result)))
    raise SystemExit(1 if result["errors"] else 0)


def table(result: dict[str, Any]) -> list[str]:
    ratios = {f"ours / {result['fastest_peer']}": result["ratio"]} | result["ratios"]
    return [
        *(f"{side:<32}{value:>10.4g} {result['unit']}" for side, value in result["medians"].items()),
        *(f"{pair}: {value:.2f} times as fast" for pair, value in ratios.items() if value is not None),
        *(
            [f"The rounds' own ratios run from {spread[0]:.2f} to {spread[1]:.2f}."]
            if (spread := result["spread"])
            else []
        ),
        *(f"{side}: {error}" for side, error in result["errors"].items()),
    ]


if __name__ == "__main__":
    main()
