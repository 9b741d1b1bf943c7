"""Rows a second for a perceptron with 4 GB of state under AdamW, on four workers.

`details` has the peak memory of each side's largest worker, from its start to its end. Ours includes a checkpoint, a
resume and the export. The kernel caps each sharded worker's data, by RLIMIT_DATA, at 45% of an unsharded one's.
"""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

import sparkdl_sync as sds
from benchmarks.speed.contest import Contest, in_gang, peak_mb, steps_a_second
from deploy.local_launcher import LocalLauncher
from sparkdl_sync.api import own_model
from sparkdl_sync.cluster.launch.supervisor import start_interpreter
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.driver.table_copies import GivenData, copy_table
from sparkdl_sync.driver.training import train
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location, locate

WORKERS = 4
MICRO = 128
STEPS = 6
FEATURES = 16
WIDTH = 2048
BLOCKS = 16
CAP = 0.45


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, rows: Tensor) -> Tensor:
        return rows + self.layers(rows)  # type: ignore[no-any-return]


def perceptron() -> nn.Sequential:
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), *(Block() for _ in range(BLOCKS)), nn.Linear(WIDTH, 2))


def _rows(count: int) -> tuple[Tensor, Tensor]:
    features = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(0))
    return features, (features[:, 0] > features[:, 1]).long()


class _Watched(LocalLauncher):
    """Notes its workers' peak memory, and has the kernel refuse them any more than a cap."""

    def __init__(self, workers: int, cap_mb: int | None) -> None:
        super().__init__(workers, "cpu")
        self._cap_mb = cap_mb
        self.peaks = {"MB": 0, "MB of data": 0}

    def start_process(self, channel: int, stacks: int, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        # Arrow's own allocator reserves a gigabyte that it does not touch, and the cap would count that.
        process = start_interpreter(channel, stacks, {**environment, "ARROW_DEFAULT_MEMORY_POOL": "system"})
        if self._cap_mb:
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (self._cap_mb * 2**20,) * 2)
        threading.Thread(target=self._watch, args=[process.pid], daemon=True).start()
        return process

    def _watch(self, pid: int) -> None:
        with contextlib.suppress(OSError, IndexError):
            while True:
                now = {"MB": peak_mb(pid), "MB of data": peak_mb(pid, "VmData")}
                self.peaks = {name: max(value, self.peaks[name]) for name, value in now.items()}
                time.sleep(0.05)


def ours(dataset: Location, details: dict[str, Any], name: str, workers: int, steps: int) -> float:
    """`shard` is left at auto, and so follows the cap."""
    launcher = _Watched(workers, int(CAP * details["unsharded"]["MB of data"]) if workers > 1 else None)
    settings: dict[str, Any] = {
        "batch_size": WORKERS * MICRO,
        "micro_batch": MICRO,
        "optimizer.name": "adamw",
        "lr.base": 1e-5,
    }
    settings |= {"epochs": 2, "checkpoint.every_seconds": 3600}
    with tempfile.TemporaryDirectory() as folder:
        speeds = []
        for last in (steps, steps + 1):
            config, parts = own_model.configured(
                perceptron, {}, settings | {"max_steps": last}, RunFolder(locate(folder))
            )
            train(config, dataset, locate(folder), workers, lambda _: contextlib.nullcontext(launcher), parts=parts)
            del parts
            speeds.append(steps_a_second(Path(folder), 1, steps))
        assert sds.load(folder).status["step"] == steps + 1
    details[name] = launcher.peaks
    details["driver"] = {"MB": peak_mb(os.getpid())}
    return speeds[0] * WORKERS * MICRO


def _with_fsdp2(note: str) -> float:
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (WORKERS,))
    with torch.device("meta"):
        model = perceptron()
    for part in (*(each for each in model if isinstance(each, Block)), model):
        fully_shard(part, mesh=mesh)
    for layer in model.to_empty(device="cpu").modules():
        if isinstance(layer, (nn.Linear, nn.LayerNorm)):
            layer.reset_parameters()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    features, labels = (each.split(MICRO)[dist.get_rank() :: WORKERS] for each in _rows(STEPS * WORKERS * MICRO))
    ends = []
    for rows, targets in zip(features, labels, strict=True):
        nn.functional.cross_entropy(model(rows), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    Path(note, str(dist.get_rank())).write_text(str(peak_mb(os.getpid())))
    return (STEPS - 1) * WORKERS * MICRO / (ends[-1] - ends[0])


def fsdp2(details: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as note:
        speed = in_gang(_with_fsdp2, note, LocalLauncher(WORKERS, "cpu"))
        details["FSDP2"] = {"MB": max(int(file.read_text()) for file in Path(note).iterdir())}
    return speed


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    features, labels = _rows(STEPS * WORKERS * MICRO)
    table = pd.DataFrame({"x": features.tolist(), "y": labels.tolist()})
    given = GivenData(table, val_data=table[:MICRO], features=["x"], label="y")
    dataset = copy_table(resolve("custom", {}), given, locate(folder), contextlib.nullcontext)  # type: ignore[arg-type]
    details: dict[str, Any] = {}
    ours(dataset, details, "unsharded", 1, 2)
    sides = {
        "ours": functools.partial(ours, dataset, details, "ours", WORKERS, STEPS),
        "FSDP2": functools.partial(fsdp2, details),
    }
    yield Contest("rows/s", sides, rounds=2, peers=["FSDP2"], details=details)
