"""The seconds that a table takes before training, in a Spark session that is running."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import DataFrame

import sparkdl_sync as sds
from benchmarks.speed import careful
from benchmarks.speed.contest import Contest, number_table, spark
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.driver.given_data import resolve_data
from sparkdl_sync.driver.table_copies import GivenData
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate

BATCH = 1024


def _one_step(rows: Any, labels: Any) -> float:
    """Give the time at which DDP has taken a step."""
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(careful.perceptron())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    some = np.random.permutation(len(rows))[: BATCH // 2]
    torch.nn.functional.cross_entropy(model(torch.tensor(rows[some])), torch.tensor(labels[some])).backward()
    optimizer.step()
    return time.time()


@contextlib.contextmanager
def first_step(folder: Path) -> Iterator[Contest]:
    """From the call to the end of the first step, on 200,000 rows of 64 columns and two workers."""
    with spark() as session:
        session.conf.set("spark.sql.execution.arrow.pyspark.enabled", "true")
        frame = number_table(session, folder / "table", 200_000, careful.COLUMNS)
        names = frame.columns[:-1]

        def ours() -> float:
            with tempfile.TemporaryDirectory() as run:
                started = time.time()
                sds.fit(
                    careful.perceptron, data=frame, features=names, run=run, workers=2, batch_size=BATCH, max_steps=1
                )
                step = next(event for event in read_events(locate(run) / "events.jsonl") if event["kind"] == "step")
                return float(step["time"] - started)

        def with_pandas() -> float:
            started = time.time()
            table: Any = frame.toPandas()
            arrays = table[names].to_numpy(np.float32), table["label"].to_numpy()
            stepped: Any = TorchDistributor(2, local_mode=False, use_gpu=False).run(_one_step, *arrays)
            return float(stepped - started)

        yield Contest("s", {"ours": ours, "baseline": with_pandas}, rounds=5)


def _seconds_to_write(recipe: str, frame: DataFrame, features: Sequence[str]) -> float:
    with tempfile.TemporaryDirectory() as run, contextlib.ExitStack() as stack:
        started = time.perf_counter()
        resolve_data(resolve(recipe, {}), GivenData(frame, features=features), RunFolder(locate(run)), stack, None, 2)
        return time.perf_counter() - started


@contextlib.contextmanager
def wide(folder: Path) -> Iterator[Contest]:
    """Making a run's dataset of 3,000 rows of 2,000 columns. The baseline has the same numbers in one array."""
    with spark() as session:
        columns = number_table(session, folder / "columns", 3000, 2000)
        names = columns.columns[:-1]
        columns.selectExpr(f"array({', '.join(names)}) AS x", "label").write.parquet((folder / "array").as_uri())
        array = session.read.parquet((folder / "array").as_uri())
        sides = {
            "ours": lambda: _seconds_to_write("custom", columns, names),
            "baseline": lambda: _seconds_to_write("custom", array, ["x"]),
            "tabular": lambda: _seconds_to_write("tabular", columns, names),
            "tabular on the array": lambda: _seconds_to_write("tabular", array, ["x"]),
        }
        yield Contest("s", sides, [("tabular", "tabular on the array")], rounds=5)
