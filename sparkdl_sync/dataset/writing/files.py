"""Writes one Parquet file of a dataset."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_sync.columns.encoder import Rows
from sparkdl_sync.columns.schema import LABEL
from sparkdl_sync.dataset import integrity
from sparkdl_sync.dataset.manifest import DataFile, RowGroup
from sparkdl_sync.schedule import shards
from sparkdl_sync.storage import Location

_PAGE_BYTES = 2**19
_MOST_ROWS_IN_A_PAGE = 1024


def write_file(
    file: Location,
    schema: pa.Schema,
    sizes: Sequence[int],
    row_group: Callable[[range], Rows],
    digest: str,
    least_groups: int = 1,
) -> DataFile:
    """Write rows of these sizes, which `row_group` gives by their numbers. `digest` stands for their content.

    It goes a row group at a time, and in small pages, because memory that is used again is far quicker than new.
    """
    sink = _Sink()
    runs = shards.row_groups(sizes, least_groups)
    # Images are compressed already, and their minimum and maximum would only bloat the footer.
    compression = {field.name: "none" if pa.types.is_binary(field.type) else "snappy" for field in schema}
    compression |= {f"{field.name}.list.element": "snappy" for field in schema if pa.types.is_list(field.type)}

    def content() -> Iterator[bytes]:
        with pq.ParquetWriter(
            sink,
            schema.with_metadata({integrity.DIGEST_KEY: digest}),
            compression=compression,
            use_dictionary=False,
            write_statistics=[LABEL],
            write_batch_size=min(max(1, _PAGE_BYTES * len(sizes) // sum(sizes)), _MOST_ROWS_IN_A_PAGE),
            **integrity.WRITE_CHECKSUMS,
        ) as writer:
            for run in runs:
                rows = row_group(run)
                columns = [_joined(own) if isinstance(own, list) else own for own in map(rows.get, schema.names)]
                writer.write_table(pa.table(columns, schema=schema), row_group_size=len(run))
                yield from sink.take()
        yield from sink.take()

    # Only a whole write can be repeated when a remote store fails.
    file.write(content() if file.is_local else b"".join(content()))
    groups = tuple(RowGroup(rows=len(run), bytes=sum(sizes[run.start : run.stop])) for run in runs)
    sha256 = sink.digest.hexdigest()
    return DataFile(name=file.name, size=sink.size, sha256=sha256, rows_digest=digest, row_groups=groups)


def _joined(contents: list[bytes]) -> pa.Array:
    """Arrow's own builder would grow its buffer, and so copy the bytes again and again."""
    ends = pa.py_buffer(np.cumsum([0, *map(len, contents)], dtype=np.int32))
    return pa.Array.from_buffers(pa.binary(), len(contents), [None, ends, pa.py_buffer(b"".join(contents))])


class _Sink(io.RawIOBase):
    """Holds what the Parquet writer has written since it was last taken, and counts and hashes all of it."""

    def __init__(self) -> None:
        self._held: list[bytes] = []
        self.size = 0
        self.digest = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._held.append(bytes(data))
        self.digest.update(data)
        self.size += len(data)
        return len(data)

    def take(self) -> list[bytes]:
        taken = self._held
        self._held = []
        return taken
