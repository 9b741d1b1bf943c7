"""Makes a DataFrame of a Delta table's current files, so that Spark needs no Delta jars."""

from __future__ import annotations

import json
import re

from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as f

from sparkdl_sync.cluster.spark.partitions import column
from sparkdl_sync.sources.delta import Snapshot

_PATH = "__sparkdl_sync_path"
_KNOWN = "__sparkdl_sync_known"
_AUTHORITY = r"^\w+:(//[^/]*)?"


def read_delta(session: SparkSession, uri: str, snapshot: Snapshot) -> DataFrame:
    """Give a snapshot's rows. A file that was written before a column was added has nulls in that column."""
    schema = types.StructType.fromJson(json.loads(snapshot.spark_schema))
    partitions = {f"{uri.rstrip('/')}/{added.file.path}": added.partition for added in snapshot.files}
    partitioned_by = list(snapshot.files[0].partition)
    stored = types.StructType([field for field in schema if field.name not in partitioned_by])
    # The option keeps Spark from taking values from folder names. Only the log's values count.
    reader = session.read.schema(stored).option("recursiveFileLookup", "true")
    rows = reader.parquet(*map(_without_globs, partitions))
    if not partitioned_by:
        return rows

    texts = types.StructType([types.StructField(name, types.StringType()) for name in [_PATH, *partitioned_by]])
    values = [(_after_authority(path), *partition.values()) for path, partition in partitions.items()]
    from_log = session.createDataFrame(values, texts).withColumn(_KNOWN, f.lit(True))
    joined = rows.withColumn(_PATH, _path_of_row()).join(f.broadcast(from_log), _PATH, "left")
    # If Spark spelt a path otherwise than the log does, the rows would get nulls without a word.
    failure = f.raise_error(f.concat(f.lit("The Delta log has no partition for "), f.col(_PATH)))
    columns = {name: column(name) for name in schema.names}
    for name in partitioned_by:
        text = f.when(f.col(_KNOWN), column(name)).otherwise(failure)
        columns[name] = text.cast(schema[name].dataType).alias(name)
    return joined.select(*columns.values())


def _path_of_row() -> Column:
    """Give the path of a row's file. Spark has it as a URI, in which a plus sign stands for itself."""
    decoded = f.url_decode(f.regexp_replace("_metadata.file_path", r"\+", "%2B"))
    return f.regexp_replace(decoded, _AUTHORITY, "")


def _after_authority(uri: str) -> str:
    return re.sub(_AUTHORITY, "", uri)


def _without_globs(path: str) -> str:
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", path)
