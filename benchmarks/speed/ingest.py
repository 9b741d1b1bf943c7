"""Files a second from class folders of photographs to Parquet, on two cores of a running Spark session."""

from __future__ import annotations

import contextlib
import functools
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import simplejpeg
from pyspark.sql import DataFrame, SparkSession, functions

import sparkdl_sync as sds
from benchmarks.speed.contest import Contest, photographs, rate, spark

TRAIN = 14_400
VAL = 1600
_SCHEMA = "path string, content binary"


def _is_whole(content: bytes) -> bool:
    """Check a JPEG as cheaply as we do: by decoding all of it to an eighth of its size, in grey."""
    try:
        simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1)
    except ValueError:
        return False
    return True


def _write_labelled(images: DataFrame, out: Path) -> None:
    label = functions.element_at(functions.split("path", "/"), -2)
    images.withColumn("label", label).write.parquet(out.as_uri(), compression="none")


def with_binary_file(session: SparkSession, source: Path, out: Path) -> None:
    """Spark lists and reads the files, and Python checks them. Rows are neither shuffled nor hashed."""

    def checked(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield batch.filter(list(map(_is_whole, batch["content"].to_pylist())))

    files = session.read.format("binaryFile").option("recursiveFileLookup", "true").load(source.as_uri())
    _write_labelled(files.select("path", "content").mapInArrow(checked, _SCHEMA), out)


def with_paths(session: SparkSession, source: Path, out: Path) -> None:
    """The driver lists the files, and Python reads and checks them. Rows are neither shuffled nor hashed."""

    def checked(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            contents = [Path(path).read_bytes() for path in batch["path"].to_pylist()]
            yield batch.append_column("content", pa.array(contents)).filter(list(map(_is_whole, contents)))

    paths = session.createDataFrame(pa.table({"path": list(map(str, source.glob("*/*/*")))})).repartition(2)
    _write_labelled(paths.mapInArrow(checked, _SCHEMA), out)


@contextlib.contextmanager
def contest(folder: Path) -> Iterator[Contest]:
    source = photographs(folder / "source", TRAIN, VAL)
    few = photographs(folder / "few", 400, 50)
    out = folder / "out"

    def side(write: Callable[[Path, Path], object]) -> float:
        write(few, out)  # The first job of a kind loads classes and modules.
        shutil.rmtree(out)
        speed = rate(TRAIN + VAL, lambda: write(source, out))
        shutil.rmtree(out)
        return speed

    with spark() as session:
        session.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "256")
        peers = {
            "binaryFile and a check": lambda: side(functools.partial(with_binary_file, session)),
            "paths and a check": lambda: side(functools.partial(with_paths, session)),
        }
        sides = {"ours": lambda: side(sds.prepare)} | peers
        yield Contest("files/s", sides, [("ours", peer) for peer in peers], peers=list(peers))


@contextlib.contextmanager
def update(folder: Path) -> Iterator[Contest]:
    """Seconds to add 1% to a dataset of the photographs, against preparing it. Each round adds new ones."""
    source = photographs(folder / "source", TRAIN, VAL)
    originals = sorted(source.glob("train/*/*.jpg"))[:: TRAIN // ((TRAIN + VAL) // 100)]
    numbers = itertools.count()

    def grown() -> float:
        for file, number in zip(originals, numbers, strict=False):
            file.with_name(f"new-{number}.jpg").write_bytes(file.read_bytes() + str(number).encode())
        return 1 / rate(1, lambda: sds.prepare(source, folder / "data", update=True))

    def anew() -> float:
        shutil.rmtree(folder / "anew", ignore_errors=True)
        return 1 / rate(1, lambda: sds.prepare(source, folder / "anew"))

    with spark():
        sds.prepare(source, folder / "data", update=True)
        yield Contest("s", {"ours": grown, "baseline": anew})
