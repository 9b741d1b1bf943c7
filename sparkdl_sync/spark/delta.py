"""Makes a DataFrame of a Delta table's current files, so that Spark needs no Delta jars."""

from __future__ import annotations

import json
import re

from pyspark.sql import DataFrame, SparkSession, types
from pyspark.sql import functions as f

from sparkdl_sync.data.delta import Snapshot
from sparkdl_sync.spark.tables import column

_PATH = "__sparkdl_sync_path"
_KNOWN = "__sparkdl_sync_known"
_AUTHORITY = r"^\w+:(//[^/]*)?"


def read_delta(session: SparkSession, uri: str, snapshot: Snapshot) -> DataFrame:
    """The table's schema gives the columns, so a file that was written before one was added has nulls in it."""
    schema = types.StructType.fromJson(json.loads(snapshot.spark_schema))
    partitioned = list(snapshot.files[0].partition)
    stored = types.StructType([field for field in schema if field.name not in partitioned])
    paths = [f"{uri.rstrip('/')}/{added.file.path}" for added in snapshot.files]
    # The option keeps Spark from taking values from folder names, which it decodes wrongly unless they are ASCII.
    reader = session.read.schema(stored).option("recursiveFileLookup", "true")
    rows = reader.parquet(*map(_without_globs, paths))
    if not partitioned:
        return rows
    texts = types.StructType([types.StructField(name, types.StringType()) for name in [_PATH, *partitioned]])
    values = [(_after_authority(path), *added.partition.values()) for path, added in zip(paths, snapshot.files, strict=True)]
    # Spark's path is a URI, in which a plus sign stands for itself.
    decoded = f.url_decode(f.regexp_replace("_metadata.file_path", r"\+", "%2B"))
    rows = rows.withColumn(_PATH, f.regexp_replace(decoded, _AUTHORITY, ""))
    known = session.createDataFrame(values, texts).withColumn(_KNOWN, f.lit(True))
    joined = rows.join(f.broadcast(known), _PATH, "left")
    lost = f.raise_error(f.concat(f.lit("The Delta log has no partition for "), f.col(_PATH)))
    typed = {name: f.when(f.col(_KNOWN), column(name)).otherwise(lost).cast(schema[name].dataType) for name in partitioned}
    return joined.select(*(typed.get(name, column(name)).alias(name) for name in schema.names))


def _after_authority(uri: str) -> str:
    return re.sub(_AUTHORITY, "", uri)


def _without_globs(path: str) -> str:
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", path)
