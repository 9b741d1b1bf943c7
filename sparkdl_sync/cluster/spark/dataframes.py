"""A Spark DataFrame as the source of a dataset."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Iterable, Iterator

import pyarrow as pa
from pyspark.sql import DataFrame

from sparkdl_sync.cluster.launch.probe import unseen
from sparkdl_sync.cluster.spark.job_errors import explain
from sparkdl_sync.cluster.spark.partitions import arrow_schema, column
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources import image_columns
from sparkdl_sync.sources.index.spool import Spool
from sparkdl_sync.sources.layouts import parquet
from sparkdl_sync.sources.layouts.labels import Hints, Labelled, by_split, numbered
from sparkdl_sync.storage import Location


def columns_of(frame: DataFrame, hints: Hints, options: tuple[str, str]) -> image_columns.ImageColumns:
    """Choose the columns of images and labels. `options` are how the user would name the two."""
    schema = arrow_schema(frame)
    return image_columns.choose_columns(schema, "the DataFrame", hints.image_column, hints.label_column, options)


def recognise(frame: DataFrame, hints: Hints, root: Location, work: Location) -> Labelled:
    """Compute a DataFrame once, keeping its images in `work`. `root` is where its relative paths start."""
    columns = columns_of(frame, hints, ("image_column=", "label_column="))
    chosen = frame.select(*map(column, columns.wanted()))
    try:
        folders = chosen.mapInArrow(functools.partial(_spool, columns, root, work), "folder string").collect()
    except Exception as error:
        raise explain(error) from None
    files = (file for row in folders for file in Spool(work / row.folder).recorded())
    description = f"a DataFrame, with images in {columns.image} and labels in {columns.label}"
    splits = by_split((file.split, file) for file in files)
    return numbered(Labelled(description, splits, other_columns=columns.others), {})


def _spool(
    columns: image_columns.ImageColumns, root: Location, work: Location, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Keep one partition's images in a folder of `work`, and give the folder's name."""
    if problems := unseen([work.parent]):
        raise UsageError("\n".join(problems))
    name = uuid.uuid4().hex
    spool = Spool(work / name)
    rows = (
        row for batch in batches for start in range(0, len(batch), 64) for row in batch.slice(start, 64).to_pylist()
    )
    spool.record(parquet.spooled(row, columns, root, spool, None) for row in rows)
    yield pa.RecordBatch.from_pydict({"folder": [name]})
