"""Fetches the rows of micro-batches, reading each row group whole and holding it while a lane needs it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sparkdl_sync.dataset import integrity, page_checksums
from sparkdl_sync.dataset.disk_cache import DiskCache, spilled
from sparkdl_sync.dataset.foreign import canonical
from sparkdl_sync.dataset.manifest import DataFile, Foreign, Split
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.storage import Location, locate

# Each column is a list of values or, if the reader was asked for that, an Arrow array.
Rows = dict[str, Any]


def fixed_rows(column: pa.FixedSizeBinaryArray, dtype: type[np.generic]) -> NDArray[Any]:
    """Copy a column that holds the bytes of equally long arrays into rows x values."""
    width = column.type.byte_width
    content = column.buffers()[1][column.offset * width : (column.offset + len(column)) * width]
    return np.frombuffer(content, dtype).reshape(len(column), -1).copy()


def stored_bytes(rows: Rows) -> int:
    """Estimate the memory that some rows take."""
    arrays = sum(column.nbytes for column in rows.values() if isinstance(column, pa.Array))
    lists = (column for column in rows.values() if isinstance(column, list))
    return int(arrays) + sum(len(value) for column in lists for value in column if isinstance(value, bytes))


@dataclass(frozen=True)
class _Group:
    batch: pa.RecordBatch
    columns: dict[str, pa.Array]
    memory: int


class SplitReader:
    """Reads one split, for one thread at a time. Row groups past `memory_bytes` spill to the temporary folder.

    With `as_arrow`, all columns but those of bytes stay Arrow arrays, so that no Python runs for each row.
    """

    def __init__(
        self,
        folder: Location,
        split: Split,
        columns: list[str],
        memory_bytes: int,
        cache_bytes: int = 0,
        foreign: Foreign | None = None,
        *,
        as_arrow: bool = False,
    ) -> None:
        self._as_arrow = as_arrow
        self._foreign = foreign
        self._folder = folder
        self._columns = columns
        self._budget = memory_bytes
        self._places = [(file, *numbered) for file in split.files for numbered in enumerate(file.row_groups)]
        self._starts = np.concatenate([[0], np.cumsum(split.group_rows)])
        self._held: dict[int, _Group] = {}
        self._whole: pa.RecordBatch | None = None
        self._windows: dict[int, range | tuple[int, ...]] = {}
        self._cache = DiskCache(cache_bytes)
        self._guard = integrity.Guard()
        self.memory_bytes = 0

    def rows(self, batch: MicroBatch) -> Rows:
        """Read a micro-batch, and let go of the row groups that no lane needs any longer."""
        if self._as_arrow and self._whole is None and batch.window == range(len(self._places)):
            self._hold_whole()
        if self._whole is not None:
            return self._columns_of(self._whole.take(batch.samples))
        return self._rows(batch.samples, {part.lane: part.window for part in batch.parts or [batch]})

    def rows_at(self, samples: Sequence[int]) -> Rows:
        """Read a few rows by their numbers in the split."""
        return self._rows(np.asarray(samples, np.int64), {0: ()})

    def _hold_whole(self) -> None:
        """Join the row groups of a split that is shuffled whole, if it fits, so that a batch is one look-up."""
        if sum(group.bytes for *_, group in self._places) <= self._budget // 2:
            groups = pa.Table.from_batches([self._read(group) for group in range(len(self._places))])
            self._whole = groups.combine_chunks().to_batches()[0]
            self.memory_bytes += self._whole.nbytes

    def _rows(self, samples: NDArray[np.int64], windows: dict[int, range | tuple[int, ...]]) -> Rows:
        groups = np.searchsorted(self._starts, samples, "right") - 1
        new = sorted(set(groups.tolist()) - self._held.keys())
        for group in new:
            self._held[group] = self._load(group)
        take = self._arrays if self._as_arrow else self._lists
        rows = take(groups, samples - self._starts[groups])
        if new or not windows.items() <= self._windows.items():
            self._windows |= windows
            for group in self._held.keys() - set().union(*self._windows.values()):
                self.memory_bytes -= self._held.pop(group).memory
        return rows

    def _lists(self, groups: NDArray[np.int64], offsets: NDArray[np.int64]) -> Rows:
        places = list(zip(groups.tolist(), offsets.tolist(), strict=True))
        return {name: [self._held[g].columns[name][row].as_py() for g, row in places] for name in self._columns}

    def _arrays(self, groups: NDArray[np.int64], offsets: NDArray[np.int64]) -> Rows:
        pieces = [self._held[group].batch.take(offsets[groups == group]) for group in np.unique(groups).tolist()]
        joined = pieces[0]
        if len(pieces) > 1:
            by_group = pa.Table.from_batches(pieces).combine_chunks().to_batches()[0]
            joined = by_group.take(np.argsort(np.argsort(groups, kind="stable")))
        return self._columns_of(joined)

    def _columns_of(self, rows: pa.RecordBatch) -> Rows:
        arrays = {name: rows.column(name) for name in self._columns}
        return {name: array.to_pylist() if pa.types.is_binary(array.type) else array for name, array in arrays.items()}

    def _load(self, group: int) -> _Group:
        batch = self._cache.get(group)
        if batch is None:
            batch = self._read(group)
            self._cache.offer(group, batch)
        memory = batch.nbytes
        if self.memory_bytes + memory > self._budget:
            batch = spilled(batch)
            memory = 0
        self.memory_bytes += memory
        return _Group(batch, {name: batch.column(name) for name in self._columns}, memory)

    def _read(self, group: int) -> pa.RecordBatch:
        stored, index, row_group = self._places[group]
        if row_group.number is not None:
            index = row_group.number
        place = locate(stored.uri) if stored.uri else self._folder / stored.name
        try:
            table = self._guard.read(place, stored, lambda: self._read_row_group(place, stored, index))
        except (OSError, pa.ArrowException) as error:
            raise SparkdlError(
                f"Cannot read row group {index} of {place}: {error}\n"
                "Check that every executor can reach it. If it is damaged, prepare the dataset again."
            ) from error
        if self._foreign:
            table = canonical(table, stored, row_group, self._foreign)
        return table.combine_chunks().to_batches()[0]

    def _read_row_group(self, place: Location, stored: DataFile, index: int) -> pa.Table:
        with place.open() as file:
            parquet = pq.ParquetFile(file, **page_checksums.VERIFY)
            integrity.require_digest(place, stored, parquet.metadata.metadata)
            columns = self._columns
            if self._foreign:
                wanted = [self._foreign.image_column, self._foreign.label_column]
                columns = [column for column in wanted if column in parquet.schema_arrow.names]
            return parquet.read_row_group(index, columns=columns, use_threads=False)
