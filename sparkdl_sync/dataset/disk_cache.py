"""Row groups on the local disk. The files have no names, so they vanish however the process ends."""

from __future__ import annotations

import mmap
import os
import tempfile
from collections.abc import Hashable

import pyarrow as pa


class DiskCache:
    """Keeps the first row groups that fit in a budget. For one thread at a time.

    Nothing is evicted: each epoch reads every row group once, so a newer one is no likelier to be needed.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.size = 0
        self._file = tempfile.TemporaryFile(buffering=0) if budget else None  # noqa: SIM115
        self._places: dict[Hashable, tuple[int, int, pa.Schema]] = {}

    def get(self, key: Hashable) -> pa.RecordBatch | None:
        """Give a row group, if it was kept."""
        if self._file is None or key not in self._places:
            return None
        offset, length, schema = self._places[key]
        return pa.ipc.read_record_batch(pa.py_buffer(os.pread(self._file.fileno(), length, offset)), schema)

    def offer(self, key: Hashable, batch: pa.RecordBatch) -> None:
        """Keep a row group, if there is room."""
        if self._file is None or self.size + batch.nbytes > self._budget:
            return
        data = batch.serialize()
        try:
            has_room = self.size + len(data) <= self._budget
            fits = has_room and os.pwrite(self._file.fileno(), data, self.size) == len(data)
        except OSError:
            fits = False  # A full disk only ends the caching.
        if fits:
            self._places[key] = (self.size, len(data), batch.schema)
            self.size += len(data)
        else:
            self._budget = self.size


def spilled(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Give the same rows, mapped from a file instead of held in memory."""
    with tempfile.TemporaryFile() as file:
        file.write(batch.serialize())
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.read_record_batch(pa.py_buffer(mapping), batch.schema)
