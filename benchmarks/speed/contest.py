"""What a benchmark gives to run.py, and the data and Spark that several of them use."""

from __future__ import annotations

import contextlib
import gzip
import itertools
import os
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from deploy.local_launcher import LocalLauncher
from deploy.sparkless import Call
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.launcher import Launcher
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.report.terminal import show_output
from sparkdl_sync.resources import PACKAGE
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.storage import locate

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


@dataclass(frozen=True)
class Contest:
    """Each side measures itself once for each call. One is "ours", and `pairs` are further ratios."""

    unit: str
    sides: Mapping[str, Callable[[], float]]
    pairs: Sequence[tuple[str, str]] = ()
    rounds: int = 3
    once: Sequence[str] = ()  # the sides that take part in the first round alone
    peers: Sequence[str] = ("baseline",)  # The fastest of these sides is the baseline.
    details: Mapping[str, Any] = field(default_factory=dict)  # what the sides have noted for the JSON


@contextlib.contextmanager
def spark(slots: int = 2) -> Iterator[SparkSession]:
    """With the JVM's usual options, as a user's session has them."""
    from pyspark.sql import SparkSession

    from sparkdl_sync.cluster.spark.session import _environment, spark_context

    with _environment({"SPARK_SUBMIT_OPTS": ""}), spark_context(f"local[{slots}]") as context:
        yield SparkSession(context)


def in_worker(function: Callable[..., float], job: object, device: str = "cpu") -> float:
    """Call a function of (job, place, emit) in a fresh process, with the environment that our workers have."""
    return float(run_gang(LocalLauncher(1, device), Call(function, job), show_output)[0])


def in_gang(function: Callable[[Any], float], job: object, launcher: Launcher | None = None) -> float:
    """Call a peer's function in each of two processes, and give the first one's result.

    They have our workers' environment, with its allocator, threads and flushing of denormals, and a process group.
    """
    with tempfile.TemporaryDirectory() as folder:
        call = Call(_in_group, (function, job, f"file://{folder}/store"))
        return float(run_gang(launcher or LocalLauncher(2, "cpu"), call, show_output)[0])


def _in_group(work: tuple[Callable[[Any], float], object, str], placement: Placement, _: object) -> float:
    import torch
    import torch.distributed as dist

    torch.set_flush_denormal(True)
    function, job, store = work
    dist.init_process_group("gloo", store, rank=placement.rank_info.rank, world_size=placement.rank_info.size)
    result = function(job)
    dist.barrier()
    return result


def require_namespaces() -> None:
    if os.geteuid() or not shutil.which("tc", path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
        raise SystemExit("This benchmark makes network namespaces, so it needs root and iproute2.")


def peak_mb(pid: int, field: str = "VmHWM") -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) // 1024


def rate(count: int, work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return count / (time.perf_counter() - started)


def steps_a_second(run: Path, warm_up: int, last: int | None = None) -> float:
    """By the driver's clock, with the validations and checkpoints between. Steps are reported in bursts."""
    steps = [event for event in read_events(locate(run) / "events.jsonl") if event["kind"] == "step"]
    ends = [step for step, later in itertools.pairwise(steps) if later["time"] - step["time"] > 0.1] + steps[-1:]
    ends = [step for step in ends if last is None or step["step"] <= last]
    first = next(step for step in ends if step["step"] >= warm_up)
    return float((ends[-1]["step"] - first["step"]) / (ends[-1]["time"] - first["time"]))


def number_table(session: SparkSession, folder: Path, rows: int, columns: int) -> DataFrame:
    """Parquet with so many columns of doubles, in two files, and last a `label` of 0 and 1."""
    values = np.random.default_rng(0).normal(size=(columns, rows))
    table = pa.table(
        {f"c{number}": column for number, column in enumerate(values)} | {"label": 1 * (values[0] > values[1])}
    )
    folder.mkdir()
    for part in range(2):
        pq.write_table(table.slice(part * rows // 2, rows // 2), folder / f"part-{part}.parquet")
    return session.read.parquet(folder.as_uri())


def shared_table(name: str) -> Path:
    file = Path(__file__).resolve().parents[3] / "shared" / "data" / "tables" / name
    if not file.exists():
        raise SystemExit(f"This benchmark needs the public table {file}.")
    return file


def flowers() -> Path:
    folder = Path(__file__).resolve().parents[3] / "shared" / "data" / "flowers"
    if not folder.is_dir():
        raise SystemExit(f"This benchmark needs photographs in class folders, in {folder}/train and {folder}/val.")
    return folder


def photographs(folder: Path, train: int, val: int = 5) -> Path:
    """Class folders of so many of the flowers, repeated as needed."""
    for split, count in (("train", train), ("val", val)):
        files = sorted((flowers() / split).glob("*/*.jpg"), key=lambda file: file.name)
        for number, file in zip(range(count), itertools.cycle(files)):
            (folder / split / file.parent.name).mkdir(parents=True, exist_ok=True)
            (folder / split / file.parent.name / f"{number}.jpg").write_bytes(file.read_bytes())
    return folder


def garments(count: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The demo's sample of Fashion-MNIST, repeated as needed."""
    images, labels = (
        np.frombuffer(gzip.decompress((PACKAGE / "sample" / name).read_bytes()), np.uint8, offset=header)
        for name, header in (("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8))
    )
    return np.resize(images, (count, 28, 28)), np.resize(labels, count)


def garment_files(folder: Path, train: int, val: int = 32) -> Path:
    folder.mkdir()
    for split, count in (("train", train), ("t10k", val)):
        for name, array in zip(("images-idx3", "labels-idx1"), garments(count), strict=True):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    return folder
