"""Time and memory to plan an ImageNet epoch, against torch's DistributedSampler in the same run.

python benchmarks/order.py
"""

from __future__ import annotations

import json
import statistics
import time
import tracemalloc
from collections.abc import Callable

import torch
from torch.utils.data import DistributedSampler, TensorDataset

from sparkdl_sync.schedule.order import EpochOrder
from sparkdl_sync.schedule.shares import Deal
from sparkdl_sync.schedule.steps import Geometry

SAMPLES = 1_281_167
ROWS_IN_GROUP = 110
REPEATS = 5


def ours(workers: int) -> int:
    geometry = Geometry(SAMPLES, 32, 8192, 256)
    rows = [ROWS_IN_GROUP] * (SAMPLES // ROWS_IN_GROUP) + [SAMPLES % ROWS_IN_GROUP]
    order = EpochOrder(geometry, rows, 0, 0, whole=False)
    steps = geometry.steps(0, geometry.steps_per_epoch)
    deal = Deal.even(geometry.lanes, workers)
    return sum(len(order.micro_batch(j).samples) for step in steps for j in deal.share(step.micro_batches, 0))


def baseline(workers: int) -> int:
    return len(list(DistributedSampler(TensorDataset(torch.empty(SAMPLES, 0)), num_replicas=workers, rank=0)))


def seconds(plan: Callable[[int], int], workers: int) -> float:
    started = time.perf_counter()
    plan(workers)
    return time.perf_counter() - started


def megabytes(plan: Callable[[int], int], workers: int) -> float:
    """Python's and numpy's allocations. Torch's are not traced, which favours the baseline."""
    tracemalloc.start()
    plan(workers)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    for workers in (1, 256):
        pairs = [(seconds(ours, workers), seconds(baseline, workers)) for _ in range(REPEATS)]
        mine, theirs = map(statistics.median, zip(*pairs, strict=True))
        figures = {"ours": mine, "baseline": theirs, "ratio": theirs / mine}
        figures |= {"ours_mb": megabytes(ours, workers), "baseline_mb": megabytes(baseline, workers)}
        print(json.dumps({"name": "order", "workers": workers} | {k: round(v, 3) for k, v in figures.items()}))


if __name__ == "__main__":
    main()
