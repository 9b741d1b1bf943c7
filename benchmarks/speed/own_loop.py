"""Rows a second that a user's own loop gets on two cores: shuffled batches of a table, and of augmented photographs.

Every side reads a copy that was written beforehand. A peer's figure is that of its best setting.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import DataLoader

import sparkdl_sync as sds
from benchmarks.speed import typical
from benchmarks.speed.contest import Contest, photographs, spark
from deploy.environments import other_python
from sparkdl_sync.cluster.launch.supervisor import KEEP_MEMORY

COLUMNS = [f"c{number}" for number in range(64)]
MOST_SECONDS = 20
# Gives the batches of so many epochs.
Batches = Callable[[], Iterable[torch.Tensor]]


class Work(NamedTuple):
    name: str
    rows: int
    batch: int
    epochs: int

    def frame(self, folder: Path) -> pd.DataFrame:
        if self is TABLE:
            values = np.random.default_rng(0).normal(size=(self.rows, len(COLUMNS))).astype(np.float32)
            return pd.DataFrame(values, columns=COLUMNS).assign(label=1 * (values[:, 0] > 0))
        files = sorted(folder.glob("source/train/*/*.jpg"))
        return pd.DataFrame({"image": [file.read_bytes() for file in files], "label": 0})


PHOTOS = Work("photographs", 3200, 32, 1)
TABLE = Work("table", 200_000, 1024, 5)


def ours(work: Work, folder: Path) -> list[Batches]:
    from sparkdl_sync import Loader

    crops = {"pipeline": "photo", "size": 224, "augment": True, "flip": True}
    image: dict[str, Any] = {"image": crops} if work is PHOTOS else {}

    def batches() -> Iterator[torch.Tensor]:
        for batch in Loader(folder / work.name, work.batch, epochs=work.epochs, **image):
            yield batch["features" if work is TABLE else "image"]

    return [batches]


def _cropped(content: bytes) -> Any:
    return typical.photo_transform()(Image.open(io.BytesIO(content)).convert("RGB"))


def petastorm(work: Work, folder: Path) -> list[Batches]:
    """Single columns with its batched loader are its quickest form of a table."""
    from petastorm import TransformSpec
    from petastorm.pytorch import BatchedDataLoader
    from petastorm.spark import SparkDatasetConverter, make_spark_converter
    from pyspark.sql import SparkSession

    session = SparkSession.builder.master("local[2]").config("spark.driver.memory", "3g").getOrCreate()
    session.conf.set(SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF, (folder / "converted").as_uri())
    frame = session.read.parquet((folder / f"{work.name}.parquet").as_uri()).repartition(16)
    converter = make_spark_converter(frame, parquet_row_group_size_bytes=8 * 2**20)
    crop = TransformSpec(
        lambda rows: rows.assign(image=[_cropped(content).numpy() for content in rows.image]),
        edit_fields=[("image", np.float32, (3, 224, 224), False)],
    )

    def batches(pool: str) -> Iterator[torch.Tensor]:
        options = {"transform_spec": crop} if work is PHOTOS else {"shuffling_queue_capacity": 16 * work.batch}
        options |= {"data_loader_fn": BatchedDataLoader, "reader_pool_type": pool, "workers_count": 2}
        with converter.make_torch_dataloader(work.batch, work.epochs, **options) as loader:
            for batch in loader:
                yield batch["image"] if work is PHOTOS else torch.stack([batch[name] for name in COLUMNS], 1)

    return [functools.partial(batches, pool) for pool in ("thread", "process")]


def streaming(work: Work, folder: Path) -> list[Batches]:
    """One array for a row is its quickest form of a table."""
    from streaming import MDSWriter, StreamingDataset

    class Dataset(StreamingDataset):  # type: ignore[misc]
        def __getitem__(self, index: int) -> Any:
            row = super().__getitem__(index)
            return _cropped(row["x"]) if work is PHOTOS else torch.tensor(row["x"]), row["label"]

    shards = folder / f"{work.name}.mds"
    if not shards.exists():
        rows = work.frame(folder)
        kind, values = ("bytes", rows.image) if work is PHOTOS else ("ndarray:float32:64", rows[COLUMNS].to_numpy())
        with MDSWriter(out=str(shards), columns={"x": kind, "label": "int"}) as writer:
            for value, label in zip(values, rows.label, strict=True):
                writer.write({"x": value, "label": label})
    # A dataset that has been read in this process hangs in a forked one, so each setting has its own copy.
    copies = {workers: shutil.copytree(shards, tempfile.mkdtemp(dir=folder), dirs_exist_ok=True) for workers in (2, 0)}

    def batches(workers: int) -> Iterator[torch.Tensor]:
        data = Dataset(local=copies[workers], shuffle=True, batch_size=work.batch)
        loader = DataLoader[Any](data, work.batch, num_workers=workers, persistent_workers=bool(workers))
        return (inputs for _ in range(work.epochs) for inputs, _label in loader)

    return [functools.partial(batches, workers) for workers in copies]


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    source = photographs(folder / "source", PHOTOS.rows)
    for work in (PHOTOS, TABLE):
        work.frame(folder).to_parquet(folder / f"{work.name}.parquet", row_group_size=work.rows // 16)
    with spark():
        sds.prepare(source, folder / PHOTOS.name)
        table = TABLE.frame(folder)
        sds.prepare(table, folder / TABLE.name, features=COLUMNS, label="label", val_data=table[:10])

    def side(library: str, work: Work) -> float:
        python = sys.executable if library == "ours" else str(other_python(library))
        variables = os.environ | KEEP_MEMORY | {"PYSPARK_PYTHON": python}
        output = subprocess.check_output([python, "-m", __name__, library, work.name, folder], env=variables)
        return float(output.splitlines()[-1])

    peers = ["petastorm", "streaming"]
    sides = {name: functools.partial(side, name, PHOTOS) for name in ("ours", *peers)}
    sides |= {f"{name}, table": functools.partial(side, name, TABLE) for name in ("ours", *peers)}
    pairs = [(f"ours{work}", f"{peer}{work}") for work in ("", ", table") for peer in peers]
    yield Contest("rows/s", sides, pairs, rounds=2, peers=peers)


def main() -> None:
    """The time includes opening a loader, but not the imports."""
    library, name, folder = sys.argv[1:]
    work = TABLE if name == TABLE.name else PHOTOS
    torch.set_num_threads(1)
    rates = []
    for batches in globals()[library](work, Path(folder)):
        started = time.perf_counter()
        rows = 0
        for batch in batches():
            rows += len(batch)
            if time.perf_counter() - started > MOST_SECONDS:
                break
        else:
            assert rows == work.rows * work.epochs, rows
        rates.append(rows / (time.perf_counter() - started))
    print(max(rates))


if __name__ == "__main__":
    # Petastorm's processes find a function only by its module's own name.
    importlib.import_module("benchmarks.speed.own_loop").main()
