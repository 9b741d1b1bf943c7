"""The files that `predict` writes."""

from __future__ import annotations

import base64
import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_sync.columns import arrays, number_text
from sparkdl_sync.storage import Location

NAMES = ("prediction", "probability", "error")
# This comes before the name of a result, where the model has a feature or a label of that name.
PREFIX = "model_"
_CSV_ROWS_AT_ONCE = 4096


class Counts(NamedTuple):
    """What became of the rows that were scored."""

    rows: int = 0
    errors: int = 0
    first_error: str | None = None

    @classmethod
    def of(cls, errors: Iterable[pa.Array]) -> Counts:
        """Count the column `error`, which comes in pieces."""
        return cls.total(cls(len(own), len(own) - own.null_count, *own.drop_null()[:1].to_pylist()) for own in errors)

    @classmethod
    def total(cls, parts: Iterable[Counts]) -> Counts:
        total = cls()
        for part in parts:
            total = cls(total.rows + part.rows, total.errors + part.errors, total.first_error or part.first_error)
        return total


def batches_in(parts: Sequence[Location], columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Read Parquet files in turn, a few thousand rows at a time."""
    for part in parts:
        with part.open() as stream:
            file = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
            yield from file.iter_batches(_CSV_ROWS_AT_ONCE, columns=columns)


def as_csv(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    """Encode any predictions. Bytes become base 64, and lists and structs JSON."""
    yield _lines([list(map(_as_text, schema.names))])
    for batch in batches:
        yield _lines(zip(*map(_csv_cells, batch.columns, schema.types), strict=True))


def _lines(rows: Iterable[Sequence[Any]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue().encode()


def _csv_cells(values: pa.Array, kind: pa.DataType) -> list[Any]:
    if pa.types.is_float32(kind):  # As a double, 0.1 would have seventeen digits.
        return list(values.cast(pa.string()).to_pylist())
    # Spark's files do not say that a time is in UTC.
    cells = arrays.dense(values.cast(kind) if pa.types.is_timestamp(kind) else values).to_pylist()
    if pa.types.is_nested(kind):
        return [None if cell is None else json.dumps(cell, ensure_ascii=False, default=_plain) for cell in cells]
    if arrays.is_binary(kind):
        cells = [None if cell is None else _plain(cell) for cell in cells]
    return list(map(_as_text, cells)) if arrays.is_binary(kind) or arrays.is_text(kind) else list(cells)


def _plain(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _as_text(cell: str | None) -> str | None:
    """Keep a cell as text if a spreadsheet would run it as a formula. A number with a sign is none."""
    may_run = cell and cell.startswith(("=", "+", "-", "@", "\t", "\r")) and cell.strip("+-")
    return f"'{cell}" if cell and may_run and not number_text.readings(cell) else cell


def schema_for_files(*, is_embedding: bool = False) -> pa.Schema:
    """Give the columns of the results for image files."""
    if is_embedding:
        return pa.schema({"id": pa.string(), "embedding": pa.list_(pa.float32()), "error": pa.string()})
    return pa.schema(zip(["id", *NAMES], [pa.string(), pa.string(), pa.float64(), pa.string()], strict=True))
