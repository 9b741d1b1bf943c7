"""Fetches the rows of micro-batches, reading each row group whole and holding it while a lane needs it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.encoder import Rows
from sparkdl_sync.dataset import integrity
from sparkdl_sync.dataset.disk_cache import DiskCache, spilled
from sparkdl_sync.dataset.foreign import canonical
from sparkdl_sync.dataset.manifest import RETIRED, DataFile, Manifest
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.formats.migrations import manifests
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.storage import Location, locate

# Joining takes twice the memory for a moment, and pays only where images are small.
_MOST_JOINED_IMAGE_BYTES = 64 * 2**20


def stored_bytes(rows: Rows) -> int:
    """Estimate the memory that some rows take."""
    of_arrays = sum(column.nbytes for column in rows.values() if isinstance(column, pa.Array))
    lists = (column for column in rows.values() if isinstance(column, list))
    return int(of_arrays) + sum(len(value) for column in lists for value in column if isinstance(value, bytes))


def taken(rows: Rows, numbers: Sequence[int] | NDArray[np.int64]) -> Rows:
    """Give some of the stored rows."""
    indices = pa.array(numbers, pa.int64())
    return {
        name: [own[n] for n in numbers] if isinstance(own, list) else own.take(indices) for name, own in rows.items()
    }


@dataclass(frozen=True)
class _Group:
    columns: dict[str, pa.Array]
    memory: int


class SplitReader:
    """Reads one split, for one thread at a time. Row groups past `memory_bytes` spill to the temporary folder."""

    def __init__(
        self,
        dataset: Location,
        manifest: Manifest,
        split_name: str,
        columns: Sequence[str],
        memory_bytes: int = 2**30,
        cache_bytes: int = 0,
    ) -> None:
        split = manifest.splits[split_name]
        self._foreign = manifest.foreign
        self._stored = manifest.schema.arrow_schema()
        self._folder = manifest.folder(dataset, split_name)
        self._columns = list(columns)
        self._has_bytes = any(pa.types.is_binary(self._stored.field(name).type) for name in columns)
        self._widths = {each.stored: each.width for each in manifest.schema.columns if each.is_full_array}
        self._budget = memory_bytes
        self._places = [(file, *numbered) for file in split.files for numbered in enumerate(file.row_groups)]
        self._starts = np.concatenate([[0], np.cumsum(split.group_rows)])
        self._held: dict[int, _Group] = {}
        most_bytes = min(memory_bytes // 2, _MOST_JOINED_IMAGE_BYTES) if self._has_bytes else memory_bytes // 2
        self._may_hold_whole = sum(split.group_bytes) <= most_bytes
        self._whole: Rows | None = None
        self._windows: dict[int, range | tuple[int, ...]] = {}
        self._turn = 0
        self._last_turns: dict[int, int] = {}  # of each lane
        self._cache = DiskCache(cache_bytes)
        self._guard = integrity.Guard()
        self.memory_bytes = 0

    def rows(self, batch: MicroBatch) -> Rows:
        """Read a micro-batch, and let go of the row groups that no lane needs any longer."""
        if self._may_hold_whole and self._whole is None and batch.window == range(len(self._places)):
            self._hold_whole()
        if self._whole is not None:
            return taken(self._whole, batch.samples)
        return self._rows(batch.samples, {part.lane: part.window for part in batch.parts or [batch]})

    def rows_at(self, samples: Sequence[int]) -> Rows:
        """Read a few rows by their numbers in the split."""
        return self._rows(np.asarray(samples, np.int64), {0: ()})

    def _hold_whole(self) -> None:
        """Join the row groups of a split that is shuffled whole, so that a batch is one look-up."""
        groups = pa.Table.from_batches([self._read(group) for group in range(len(self._places))])
        self._whole = {
            name: values.to_pylist() if arrays.is_binary(values.type) else values.combine_chunks()
            for name, values in zip(groups.column_names, groups.columns, strict=True)
        }
        self.memory_bytes += groups.nbytes

    def _rows(self, samples: NDArray[np.int64], windows: dict[int, range | tuple[int, ...]]) -> Rows:
        groups = np.searchsorted(self._starts, samples, "right") - 1
        new = sorted(set(groups.tolist()) - self._held.keys())
        for group in new:
            self._held[group] = self._load(group)
        rows = self._taken(groups, samples - self._starts[groups])
        self._turn += 1
        self._last_turns |= dict.fromkeys(windows, self._turn)
        if new or not windows.items() <= self._windows.items():
            self._windows |= windows
            # Lanes take turns. One that has missed two rounds has gone to another worker.
            oldest = self._turn - 2 * len(self._windows)
            self._windows = {lane: own for lane, own in self._windows.items() if self._last_turns[lane] >= oldest}
            for group in self._held.keys() - set().union(*self._windows.values()):
                self.memory_bytes -= self._held.pop(group).memory
        return rows

    def _taken(self, groups: NDArray[np.int64], offsets: NDArray[np.int64]) -> Rows:
        """Take images one by one, which copies each once. No Python runs for each row of the other columns."""
        places = list(zip(groups.tolist(), offsets.tolist(), strict=True)) if self._has_bytes else []
        by_group = [(self._held[group], pa.array(offsets[groups == group])) for group in np.unique(groups).tolist()]
        in_order = pa.array(np.argsort(np.argsort(groups, kind="stable")))
        rows: Rows = {}
        for name in self._columns:
            if arrays.is_binary(by_group[0][0].columns[name].type):
                rows[name] = [self._held[group].columns[name][row].as_py() for group, row in places]
                continue
            pieces = [group.columns[name].take(own) for group, own in by_group]
            rows[name] = pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces).take(in_order)
        return rows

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
        return _Group({name: batch.column(name) for name in self._columns}, memory)

    def _read(self, group: int) -> pa.RecordBatch:
        stored, index, row_group = self._places[group]
        if row_group.number is not None:
            index = row_group.number
        place = locate(stored.uri) if stored.uri else self._folder / stored.name
        try:
            table = self._wherever_it_is(place, stored, index)
        except (OSError, pa.ArrowException) as error:
            raise SparkdlError(
                f"Cannot read row group {index} of {place}: {error}\n"
                "Check that every executor can reach it. If it is damaged, prepare the dataset again."
            ) from error
        if self._foreign:
            table = canonical(table, stored, row_group, self._foreign).select(self._columns)
        (batch,) = manifests.upgraded_rows(table, self._stored).combine_chunks().to_batches()
        return pa.RecordBatch.from_pydict({name: self._quick_to_take(name, batch[name]) for name in batch.schema.names})

    def _wherever_it_is(self, place: Location, stored: DataFile, index: int) -> pa.Table:
        """An update may retire a file at any moment."""
        retired = place.parent.parent / RETIRED / place.parent.name / place.name
        try:
            return self._guard.read(place, stored, lambda: self._read_row_group(place, stored, index))
        except (OSError, SparkdlError):
            if place.exists() or not retired.exists():
                raise
        return self._guard.read(retired, stored, lambda: self._read_row_group(retired, stored, index))

    def _quick_to_take(self, name: str, values: pa.Array) -> pa.Array:
        """Arrow takes rows five times as quickly from lists whose type has their length."""
        width = self._widths.get(name)
        return pa.FixedSizeListArray.from_arrays(values.flatten(), width) if width else values

    def _read_row_group(self, place: Location, stored: DataFile, index: int) -> pa.Table:
        with place.open() as file:
            parquet = pq.ParquetFile(file, **integrity.VERIFY_CHECKSUMS)
            integrity.require_digest(place, stored, parquet.metadata.metadata)
            columns = self._columns
            if self._foreign:
                wanted = [self._foreign.image_column, self._foreign.label_column]
                columns = [column for column in wanted if column in parquet.schema_arrow.names]
            return parquet.read_row_group(index, columns=columns, use_threads=False)
