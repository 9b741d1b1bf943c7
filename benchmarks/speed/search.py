"""The epochs that a search needs to reach the best validation loss of a random search, whose trials all finish.

A side's figure is its median over three tables and three seeds. Epochs are counted and not timed, so the trials train
in this process.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import pkgutil
import random
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.speed.contest import Contest, shared_table
from sparkdl_sync.api.fitting import Fitting
from sparkdl_sync.api.searches import SearchCall
from sparkdl_sync.driver.table_copies import GivenData
from sparkdl_sync.errors import RequirementError
from sparkdl_sync.storage import locate

LABELS = {"credit.csv": "Status", "diamonds.csv": "price", "lecture-ratings.csv": "y"}
SEEDS = range(3)
ROWS = 3000
EPOCHS = 16
RANDOM_TRIALS = 16
RANGES: dict[str, Any] = {
    "lr.base": (1e-4, 0.3, "log"),
    "optimizer.weight_decay": (1e-5, 1.0, "log"),
    "tabular.dropout": (0, 0.5),
}


def table_of(name: str, seed: int, space: dict[str, Any], out: Path, trials: int) -> list[dict[str, Any]]:
    rows = pd.read_csv(shared_table(name)).sample(ROWS, random_state=0)
    settings = {"epochs": EPOCHS, "patience": None, "batch_size": 256, "exact": True, "seed": seed}
    call = SearchCall.of(Fitting.of("tabular", {}, settings), space, locate(out), trials, 1, 1)
    here = pkgutil.resolve_name("tests.inline:in_this_process")
    return call.run(GivenData(rows, label=LABELS[name]), here, None)[0]


def random_best(name: str, seed: int, folder: Path) -> float:
    draws = random.Random(f"{name} {seed}")

    def drawn(low: float, high: float, scale: str = "linear") -> float:
        return math.exp(draws.uniform(math.log(low), math.log(high))) if scale == "log" else draws.uniform(low, high)

    losses = []
    for _ in range(RANDOM_TRIALS):
        values = {setting: [drawn(*ends)] for setting, ends in RANGES.items()}
        with contextlib.suppress(RequirementError):  # It has diverged.
            losses.append(table_of(name, seed, values, Path(tempfile.mkdtemp(dir=folder)), 1)[0]["val_loss"])
    return float(min(losses))


def epochs_to(loss: float, name: str, seed: int, out: Path) -> float:
    """Lengthen a search until a trial is as good. It is infinite if that takes more epochs than the random one had."""
    trials = 2
    while True:
        trials += 2
        table = table_of(name, seed, RANGES, out, trials)
        for row, spent in zip(table, itertools.accumulate(row["epochs_done"] for row in table), strict=True):
            if spent > RANDOM_TRIALS * EPOCHS:
                return math.inf
            if row.get("val_loss", math.inf) <= loss:
                return float(spent)


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    details: dict[str, float] = {}

    def ours() -> float:
        for name, seed in itertools.product(LABELS, SEEDS):
            best = random_best(name, seed, folder)
            details[f"{name}, seed {seed}"] = epochs_to(best, name, seed, folder / f"{name}-{seed}")
        return statistics.median(details.values())

    yield Contest("epochs", {"ours": ours, "baseline": lambda: RANDOM_TRIALS * EPOCHS}, rounds=1, details=details)
