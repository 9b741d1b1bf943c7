"""Files a second from class folders of photographs to Parquet, on two cores of a running Spark session."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pyspark.sql import SparkSession, functions, types

import sparkdl_sync as sds
from benchmarks.speed.contest import Contest, photographs, rate, spark
from sparkdl_sync.data.ingest.layouts.found import Hints
from sparkdl_sync.data.ingest.preparation import Options
from sparkdl_sync.driver.preparation import prepare
from sparkdl_sync.storage import locate

TRAIN = 14_400
VAL = 1600


def with_petastorm(session: SparkSession, source: Path, out: Path) -> None:
    """Its codec takes pixels, so each image is decoded, which checks it, and encoded again. Rows are not shuffled."""
    from petastorm.codecs import CompressedImageCodec, ScalarCodec
    from petastorm.etl.dataset_metadata import materialize_dataset
    from petastorm.unischema import Unischema, UnischemaField, dict_to_spark_row

    fields = [
        UnischemaField("id", np.str_, (), ScalarCodec(types.StringType()), False),
        UnischemaField("image", np.uint8, (None, None, 3), CompressedImageCodec("jpeg", 90), False),
        UnischemaField("label", np.int64, (), ScalarCodec(types.LongType()), False),
    ]
    schema = Unischema("Photos", fields)
    classes = sorted(os.listdir(source / "train"))

    def row(path: str) -> Any:
        import cv2

        image = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
        return dict_to_spark_row(schema, {"id": path, "image": image, "label": classes.index(path.split("/")[-2])})

    with materialize_dataset(session, out.as_uri(), schema, 16):
        rows = session.sparkContext.parallelize(list(map(str, source.glob("*/*/*"))), 8).map(row)
        session.createDataFrame(rows, schema.as_spark_schema()).write.parquet(out.as_uri(), compression="none")


def with_binary_file(session: SparkSession, source: Path, out: Path) -> None:
    files = session.read.format("binaryFile").option("recursiveFileLookup", "true").load(source.as_uri())
    label = functions.element_at(functions.split("path", "/"), -2)
    files.select("path", "content", label.alias("label")).write.parquet(out.as_uri(), compression="none")


def unchecked(source: Path, out: Path) -> None:
    prepare(locate(source), locate(out), Options(check=False), Hints())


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
        sides = {
            "ours": lambda: side(sds.prepare),
            "baseline": lambda: side(functools.partial(with_petastorm, session)),
            "ours, unchecked": lambda: side(unchecked),
            "binaryFile": lambda: side(functools.partial(with_binary_file, session)),
        }
        yield Contest("files/s", sides, [("ours, unchecked", "binaryFile"), ("ours", "binaryFile")])
