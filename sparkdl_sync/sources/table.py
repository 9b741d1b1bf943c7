"""A user's table, whatever it came from."""

from __future__ import annotations

import functools
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

import pyarrow as pa

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.column import Cells
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.columns.spelling import loose
from sparkdl_sync.console import some
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.sources.partitions import InMemory, Partitions

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import DataFrame

_ABSOLUTE = re.compile(r"/|\w+:/")


@dataclass(frozen=True)
class Binding:
    """Takes a schema's cells from a batch of a table, which may spell the columns' names otherwise."""

    names: Mapping[str, str]  # the table's, by the schema's
    paths: Sequence[str] = ()  # the schema's columns whose relative paths start at `folder`
    folder: str | None = None

    @property
    def selected(self) -> list[str]:
        return list(dict.fromkeys(self.names.values()))

    def __call__(self, batch: pa.RecordBatch) -> Cells:
        by_name = dict(zip(batch.schema.names, batch.columns, strict=True))
        cells = {source: by_name[name] for source, name in self.names.items()}
        for source in self.paths:
            cells[source] = arrays.read_distinct(cells[source], self._whole_path, pa.string())[0]
        return cells

    def _whole_path(self, path: str) -> str:
        return path.strip() if _ABSOLUTE.match(path.strip()) else f"{self.folder}/{path.strip()}"


@dataclass(frozen=True)
class Table:
    partitions: Partitions
    has_types: bool = True  # A CSV file has only text.
    decimal_mark: str = "."  # that goes with a CSV file's delimiter
    folder: str | None = None  # where a CSV file's relative paths start

    @functools.cached_property
    def names(self) -> list[str]:
        return list(self.partitions.schema.names)

    @functools.cached_property
    def _fields(self) -> dict[str, list[pa.Field]]:
        fields = defaultdict(list)
        for field in self.partitions.schema:
            fields[loose(field.name)].append(field)
        return dict(fields)

    def has(self, name: str) -> bool:
        """Tell whether there is such a column. Case does not matter, as it does not to Spark."""
        return loose(name) in self._fields

    def field(self, name: str) -> pa.Field:
        """Give a column's own name and its type."""
        found = self._fields.get(loose(name), [])
        if not found:
            hint = did_you_mean(name, self.names)
            raise UsageError(f"The table has no column '{name}'.{hint} It has: {some(self.names, 30)}.")
        if len(found) > 1:
            raise UsageError(
                f"The table has two columns called {found[0].name} and {found[1].name}. Rename or drop one."
            )
        return found[0]

    def bound(self, schema: Schema) -> Binding:
        """Find a schema's columns, and refuse any whose type it could never read."""
        names = {source: self.field(source).name for source in schema.sources}
        empty = {source: pa.nulls(0, self.field(source).type) for source in names}
        for column in schema.columns:
            column.read(empty)
        paths = [column.source for column in schema.columns if column.reads_files and self.folder]
        return Binding(names, paths, self.folder)

    def cells(self, schema: Schema) -> Cells:
        """Give all of a schema's cells, of a table that is in memory."""
        assert isinstance(self.partitions, InMemory)
        columns = [column.combine_chunks() for column in self.partitions.table.columns]
        return self.bound(schema)(pa.RecordBatch.from_arrays(columns, self.names))


def is_spark_frame(data: object) -> TypeGuard[DataFrame]:
    """Recognise a DataFrame of classic Spark or of Spark Connect, without importing either."""
    return hasattr(type(data), "mapInArrow")


def is_pandas_frame(data: object) -> TypeGuard[pd.DataFrame]:
    return any(base.__name__ == "DataFrame" and base.__module__.startswith("pandas") for base in type(data).__mro__)


def from_pandas(frame: pd.DataFrame) -> Table:
    """Give a pandas frame's columns. Its index is none of them."""
    columns = [_from_series(series) for _, series in frame.items()]
    return Table(InMemory(pa.table(columns, names=list(map(str, frame.columns)))))


def _from_series(series: pd.Series) -> pa.Array:
    if series.dtype == object:
        if any(map(_is_conversation, series.dropna()[:1])):  # Arrow would give all rows' messages one schema.
            series = series.map(
                lambda cell: cell if isinstance(cell, str) else json.dumps(cell, default=_listed), na_action="ignore"
            )
        series = series.map(_plain_cell) if any(map(_is_tensor, series.dropna()[:1])) else series
    try:
        values = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Its cells have several types, as numbers with a word among them have.
        values = pa.array(series.map(str, na_action="ignore"), pa.string(), from_pandas=True)
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    return values.cast(pa.string()) if arrays.is_text(values.type) else values


def _is_conversation(cell: Any) -> bool:
    return isinstance(cell, (list, tuple)) and any(isinstance(each, dict) and "role" in each for each in cell)


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _is_tensor(cell: Any) -> bool:
    """Recognise what Arrow does not take: a Spark ML vector, or an array of several dimensions."""
    return hasattr(cell, "toArray") or getattr(cell, "ndim", 0) > 1


def _plain_cell(cell: Any) -> Any:
    if not _is_tensor(cell):
        return cell
    return (cell.toArray() if hasattr(cell, "toArray") else cell).tolist()
