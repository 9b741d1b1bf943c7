"""Moves and counts Arrow batches on Spark. It knows nothing of what their columns mean."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as f
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_type

from sparkdl_sync.cluster.spark.job_errors import explain
from sparkdl_sync.sources.partitions import Batches, InMemory, Partitions, Piece

T = TypeVar("T")
R = TypeVar("R")
_ROWS_IN_A_PIECE = 2048
_FEW_COLUMNS = 50
_PICKLED = "pickled binary"


def column(name: str) -> Column:
    """Give the column of exactly this name, which may hold dots or backticks."""
    return f.col(quoted(name))


def quoted(name: str) -> str:
    """Spell a column's name for SQL."""
    return f"`{name.replace('`', '``')}`"


def is_vector(kind: types.DataType) -> bool:
    return type(kind).__name__ == "VectorUDT"


def arrow_schema(frame: DataFrame) -> pa.Schema:
    """Give a DataFrame's schema in Arrow's types."""
    return pa.schema([(field.name, _arrow_type(field.dataType)) for field in frame.schema.fields])


def _arrow_type(kind: types.DataType) -> pa.DataType:
    if isinstance(kind, types.TimestampType):  # Spark 4 asks for a zone here, and Spark 3 takes none.
        return pa.timestamp("us", "UTC")
    try:
        return pa.string() if isinstance(kind, types.VarcharType | types.CharType) else to_arrow_type(kind)
    except Exception:  # No kind of column takes a type that Arrow lacks.
        return pa.struct({kind.simpleString(): pa.null()})


class OnSpark(Partitions):
    """A DataFrame, and what is yet to be done to its batches. Steps that follow one another share a Python worker."""

    def __init__(
        self, frame: DataFrame, schema: pa.Schema | None = None, step: Callable[[Batches], Batches] | None = None
    ) -> None:
        self._frame = frame
        self._step = step
        self.schema = arrow_schema(frame) if schema is None else schema

    @classmethod
    def of_pieces(cls, session: SparkSession, pieces: Sequence[Piece], schema: pa.Schema) -> OnSpark:
        """Have a task read each piece."""

        def read(batches: Batches) -> Batches:
            for number in (number for batch in batches for number in batch["id"].to_pylist()):
                yield from pieces[number]()

        return cls(session.range(0, len(pieces), 1, len(pieces)), schema, read)

    @classmethod
    def of(cls, session: SparkSession, partitions: Partitions) -> OnSpark:
        """Send any rows that the driver holds to Spark, in their order. Spark 3 has no public call for that."""
        if isinstance(partitions, OnSpark):
            return partitions
        assert isinstance(partitions, InMemory)
        pieces = [(_streamed(batch),) for batch in partitions.table.to_batches(_ROWS_IN_A_PIECE)]
        return cls(session.createDataFrame(pieces, "piece binary"), partitions.schema, _unstreamed)

    def frame(self) -> DataFrame:
        """Give the rows as a DataFrame."""
        if self._step is None:
            return self._frame
        return _mapped(self._frame, self._step, from_arrow_schema(self.schema))

    def select(self, names: Sequence[str]) -> Partitions:
        fields = dict(zip(self.schema.names, self.schema, strict=True))
        schema = pa.schema([fields[name] for name in names])
        if self._step:
            return self.map(lambda batches: (batch.select(list(names)) for batch in batches), schema)
        vectors = {field.name for field in self._frame.schema if is_vector(field.dataType)}
        # A Column takes several calls to the JVM, which adds up to seconds for a wide table.
        frame = self._frame if list(names) == self.schema.names else self._frame.selectExpr(*map(quoted, names))
        for name in vectors.intersection(names):
            frame = frame.withColumn(name, f.unwrap_udt(column(name)))
        return OnSpark(frame, schema)

    def map(self, function: Callable[[Batches], Batches], schema: pa.Schema) -> Partitions:
        return OnSpark(self._frame, schema, functools.partial(_after, self._step, function))

    def grouped(self, keys: Sequence[str], partitions: int, then_by: Sequence[str] = ()) -> Partitions:
        return OnSpark(self.frame().repartition(partitions, *keys).sortWithinPartitions(*keys, *then_by), self.schema)

    def scattered(self, partitions: int) -> Partitions:
        """Deal the rows out evenly."""
        return OnSpark(self.frame().repartition(partitions), self.schema)

    @contextlib.contextmanager
    def cached(self) -> Iterator[Partitions]:
        frame = self.frame().persist()
        try:
            yield OnSpark(frame, self.schema)
        finally:
            frame.unpersist()

    def union(self, other: Partitions) -> Partitions:
        return OnSpark(self.frame().union(OnSpark.of(self._frame.sparkSession, other).frame()), self.schema)

    def results(self, function: Callable[[Batches], T]) -> list[T]:
        return _collected(self._pickled(function))

    def reduced(self, function: Callable[[Batches], T], combine: Callable[[Iterator[T]], R]) -> R:
        def combined(batches: Batches) -> R:
            return combine(pickle.loads(cell.as_buffer()) for batch in batches for cell in batch.column(0))

        # A DataFrame with no rows may have no partitions either.
        results = OnSpark(self._pickled(function).repartition(1)).results(combined)
        return results[0] if results else combine(iter([function(iter([]))]))

    def _pickled(self, function: Callable[[Batches], Any]) -> DataFrame:
        def result(batches: Batches) -> Batches:
            yield pa.RecordBatch.from_pydict({"pickled": [pickle.dumps(function(batches))]})

        return _mapped(self._frame, functools.partial(_after, self._step, result), _PICKLED)


def _mapped(frame: DataFrame, function: Callable[[Batches], Batches], schema: types.StructType | str) -> DataFrame:
    """`mapInArrow` is slow on many columns, and misreads a dot in a name. Numbers of one type go in one array then."""
    names = frame.columns
    if len(names) <= _FEW_COLUMNS and not any("." in name or "`" in name for name in names):
        return frame.mapInArrow(function, schema)
    by_type = defaultdict(list)
    for number, field in enumerate(frame.schema):
        by_type[field.dataType if isinstance(field.dataType, types.NumericType) else number].append(field.name)
    groups = list(by_type.values())

    def unpacked(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = {}
        for group, packed in zip(groups, batch.columns, strict=True):
            for place, name in enumerate(group):
                columns[name] = pc.list_element(packed, place) if len(group) > 1 else packed
        return pa.RecordBatch.from_arrays([columns[name] for name in names], names)

    listed = [f"array({', '.join(map(quoted, group))})" if len(group) > 1 else quoted(group[0]) for group in groups]
    packed = frame.selectExpr(*(f"{expression} AS c{number}" for number, expression in enumerate(listed)))
    return packed.mapInArrow(lambda batches: function(map(unpacked, batches)), schema)


def _after(step: Callable[[Batches], Batches] | None, function: Callable[[Batches], Batches], batches: Any) -> Batches:
    return function(filter(len, step(batches) if step else batches))


def _collected(pickled: DataFrame) -> list[Any]:
    try:
        rows = pickled.collect()
    except Exception as error:
        raise explain(error) from None
    # These come from our own functions, over the session's own channel.
    return [pickle.loads(row[0]) for row in rows]


def _streamed(batch: pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue().to_pybytes())


def _unstreamed(batches: Batches) -> Batches:
    for batch in batches:
        for piece in batch["piece"].to_pylist():
            yield from pa.ipc.open_stream(piece)
