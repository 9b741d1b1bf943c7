"""Rows in Arrow batches, and the few ways in which they are moved and counted.

Spark does that for large tables. What is done to each batch is the same code either way.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa

T = TypeVar("T")
R = TypeVar("R")
Batches = Iterator[pa.RecordBatch]
# Reads one part of a table. It can be pickled.
Piece = Callable[[], Batches]
_ROWS_IN_A_BATCH = 2**16


class Partitions(abc.ABC):
    """Each function is called once for each partition, perhaps on another machine. No batch is empty."""

    schema: pa.Schema

    @abc.abstractmethod
    def select(self, names: Sequence[str]) -> Partitions:
        """Keep some columns."""

    @abc.abstractmethod
    def map(self, function: Callable[[Batches], Batches], schema: pa.Schema) -> Partitions:
        """Turn each partition's batches into others, which have this schema."""

    @abc.abstractmethod
    def grouped(self, keys: Sequence[str], partitions: int, then_by: Sequence[str] = ()) -> Partitions:
        """Bring rows with the same keys together, sorted by those and then by more columns."""

    @abc.abstractmethod
    def cached(self) -> contextlib.AbstractContextManager[Partitions]:
        """Keep the rows for a block that reads them several times."""

    @abc.abstractmethod
    def union(self, other: Any) -> Partitions:
        """Add the partitions of another table with the same schema."""

    @abc.abstractmethod
    def results(self, function: Callable[[Batches], T]) -> list[T]:
        """Give each partition's result."""

    @abc.abstractmethod
    def reduced(self, function: Callable[[Batches], T], combine: Callable[[Iterator[T]], R]) -> R:
        """Combine the partitions' results, in any order, before anything comes to the driver."""


class InMemory(Partitions):
    """One partition, in this process."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self.schema = table.schema

    @classmethod
    def of(cls, batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> InMemory:
        return cls(pa.Table.from_batches(list(batches), schema))

    def batches(self) -> Batches:
        return filter(len, self.table.to_batches(_ROWS_IN_A_BATCH))

    def select(self, names: Sequence[str]) -> Partitions:
        return InMemory(self.table.select(names))

    def map(self, function: Callable[[Batches], Batches], schema: pa.Schema) -> Partitions:
        return InMemory.of(function(self.batches()), schema)

    def grouped(self, keys: Sequence[str], partitions: int, then_by: Sequence[str] = ()) -> Partitions:
        return InMemory(self.table.sort_by([(name, "ascending") for name in (*keys, *then_by)]))

    def cached(self) -> contextlib.AbstractContextManager[Partitions]:
        return contextlib.nullcontext(self)

    def union(self, other: Partitions) -> Partitions:
        if isinstance(other, InMemory):
            return InMemory(pa.concat_tables([self.table, other.table]))
        return other.union(self)

    def results(self, function: Callable[[Batches], T]) -> list[T]:
        return [function(self.batches())]

    def reduced(self, function: Callable[[Batches], T], combine: Callable[[Iterator[T]], R]) -> R:
        return combine(iter(self.results(function)))


class Where(Partitions):
    """The rows whose cell in one column passes a test. Only the columns that are selected are ever read."""

    def __init__(self, source: Partitions, column: str, test: Callable[[pa.Array], Any]) -> None:
        self._source = source
        self._column = column
        self._test = test
        self.schema = source.schema

    def select(self, names: Sequence[str]) -> Partitions:
        column = self._column
        test = self._test
        read = self._source.select(list(dict.fromkeys([*names, column])))

        def kept(batches: Batches) -> Batches:
            return (batch.filter(pa.array(test(batch[column]))).select(list(names)) for batch in batches)

        return read.map(kept, pa.schema(map(read.schema.field, names)))

    @property
    def _whole(self) -> Partitions:
        return self.select(self.schema.names)

    def map(self, function: Callable[[Batches], Batches], schema: pa.Schema) -> Partitions:
        return self._whole.map(function, schema)

    def grouped(self, keys: Sequence[str], partitions: int, then_by: Sequence[str] = ()) -> Partitions:
        return self._whole.grouped(keys, partitions, then_by)

    def cached(self) -> contextlib.AbstractContextManager[Partitions]:
        return self._whole.cached()

    def union(self, other: Partitions) -> Partitions:
        return self._whole.union(other)

    def results(self, function: Callable[[Batches], T]) -> list[T]:
        return self._whole.results(function)

    def reduced(self, function: Callable[[Batches], T], combine: Callable[[Iterator[T]], R]) -> R:
        return self._whole.reduced(function, combine)
