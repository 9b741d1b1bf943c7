"""Reads Parquet whose times are in nanoseconds, as pandas writes them. Spark takes those only as whole numbers."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as f

from sparkdl_sync.cluster.spark.partitions import quoted
from sparkdl_sync.sources.index.file import opened
from sparkdl_sync.sources.index.tree import Listing
from sparkdl_sync.sources.layouts import parquet

_ZONED = "timestamp_micros({} div 1000)"
_WITHOUT_ZONE = "TIMESTAMP_NTZ'1970-01-01 00:00:00' + make_dt_interval(0, 0, 0, ({} div 1000) * 0.000001)"


def read_parquet(session: SparkSession, uri: str, listing: Listing) -> DataFrame:
    """Give a DataFrame with times in microseconds."""
    fields = _in_nanoseconds(listing)
    if fields:  # Without this they are an error, so it changes no read of the session's that works.
        session.conf.set("spark.sql.legacy.parquet.nanosAsLong", "true")
    frame = session.read.parquet(uri)
    for field in fields:
        conversion = _ZONED if field.type.tz else _WITHOUT_ZONE
        frame = frame.withColumn(field.name, f.expr(conversion.format(quoted(field.name))))
    return frame


def _in_nanoseconds(listing: Listing) -> list[pa.Field]:
    file = next(iter(parquet.data_files(listing)), None)
    if file is None:
        return []
    with opened(file, listing.root) as stream, parquet.readable(file):
        schema = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us").schema_arrow
    return [field for field in schema if pa.types.is_timestamp(field.type) and field.type.unit == "ns"]
