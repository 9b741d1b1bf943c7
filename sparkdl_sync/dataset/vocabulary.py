"""A category's vocabulary, as a Parquet file. The value in row i has the index i + 1."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.parquet as pq


def dumps(values: pa.Array) -> bytes:
    """Give the file of some distinct values, which are put in order."""
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"value": values}).sort_by("value"), sink, use_dictionary=False)
    return bytes(sink.getvalue().to_pybytes())


def loads(data: bytes) -> pa.Array:
    """Give a file's values, in order."""
    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)["value"].combine_chunks()
