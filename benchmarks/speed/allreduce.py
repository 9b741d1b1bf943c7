"""Milliseconds to sum ResNet-50's 25.6 million floats between two processes of one host."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.speed.contest import Contest
from deploy.local_launcher import LocalLauncher
from deploy.sparkless import Call
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.runs.messages import Send
from sparkdl_sync.worker.entries import joined

FLOATS = 25_600_000


def worker(way: tuple[str, bool], placement: Placement, emit: Send) -> float:
    """The tensor is allocated as gradients are. Over torch alone, a sum is a bare `torch.distributed.all_reduce`."""
    with joined(placement, way[0], emit, shared_memory=way[1]) as collective:
        tensor = collective.zeros(FLOATS, torch.float32, torch.device("cpu"))
        times = []
        for _ in range(15):
            tensor.fill_(collective.rank + 1)
            collective.start_sum(torch.zeros(1), "together").wait()
            started = time.perf_counter()
            collective.start_sum(tensor, "gradients").wait()
            times.append(time.perf_counter() - started)
            assert tensor.min() == tensor.max() == 3
        return 1000 * statistics.median(times[2:])


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    def side(backend: str, *, shared: bool) -> float:
        return float(max(run_gang(LocalLauncher(2, "cpu"), Call(worker, (backend, shared)), lambda _: None)))

    sides = {
        "ours": lambda: side("auto", shared=True),
        "baseline": lambda: side("torch", shared=False),
        "Horovod": lambda: side("horovod", shared=False),
    }
    yield Contest("ms", sides, [("ours", "Horovod")])
