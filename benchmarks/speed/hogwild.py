"""The seconds from the workers' start until embeddings of lecture ratings validate at a given RMSE, on two workers."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

import sparkdl_sync as sds
from benchmarks.speed.contest import Contest, shared_table, spark
from benchmarks.tables import Ratings
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.storage import locate

RMSE = 1.23
_MEAN_RATING = 3.2


def _sparse_ratings(sizes: Mapping[str, int]) -> nn.Module:
    model = Ratings(sizes, _MEAN_RATING)
    model.students.sparse = model.lecturers.sparse = True
    return model


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    reached: dict[str, list[Any]] = {}
    with spark() as session:
        frame = session.read.csv(shared_table("lecture-ratings.csv").as_uri(), header=True, inferSchema=True).cache()
        features = {"student": sds.Category("s"), "lecturer": sds.Category("d")}

        def side(updates: str, batch_size: int) -> float:
            with tempfile.TemporaryDirectory() as run:
                settings: dict[str, Any] = {
                    "updates": updates,
                    "batch_size": batch_size,
                    "epochs": 4,
                    "lr.decay_fractions": (),
                }
                sds.fit(
                    _sparse_ratings, data=frame, features=features, label="y", run=run, workers=2, lr=0.003, **settings
                )
                events = list(read_events(locate(run) / "events.jsonl"))
            first = next(event for event in events if event["kind"] == "worker")
            validations = [event for event in events if event["kind"] == "validation"]
            errors = [round(event["metrics"]["val_rmse"], 4) for event in validations]
            reached.setdefault(f"{updates}, {batch_size}", []).append(errors)
            good = itertools.compress(validations, (error <= RMSE for error in errors))
            return float(next(good)["time"] - first["time"])

        sides = {
            "ours": lambda: side("hogwild", 128),
            "baseline": lambda: side("synchronous", 128),
            "hogwild at 1,024": lambda: side("hogwild", 1024),
            "synchronous at 1,024": lambda: side("synchronous", 1024),
        }
        yield Contest("s", sides, [("hogwild at 1,024", "synchronous at 1,024")], details=reached)
