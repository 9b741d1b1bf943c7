"""What an executor does with a table's rows: writes them as the files of a dataset."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_sync.data.dataset import integrity, page_checksums
from sparkdl_sync.data.dataset.manifest import DataFile, RowGroup
from sparkdl_sync.schedule import shards
from sparkdl_sync.storage import Location


def write_files(
    dataset: Location, classes: Sequence[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Write rows that are sorted by `file`, which is a path in the dataset. Yield each file's description."""
    index = {name: number for number, name in enumerate(classes)}
    for path, pieces in itertools.groupby(_pieces(batches), lambda piece: piece["file"][0].as_py()):
        table = pa.Table.from_batches(list(pieces))
        features = _as_bytes(table["features"].combine_chunks().flatten().to_numpy(), np.float32, len(table))
        if classes:
            values = [index[name] for name in table["label"].to_pylist()]
        else:
            values = table["label"].combine_chunks().flatten().to_numpy()
        labels = _as_bytes(values, np.float64, len(table))
        digest = _digest(features, labels)
        stored = pa.table({"features": features, "label": labels}, metadata={integrity.DIGEST_KEY: digest})
        sink = pa.BufferOutputStream()
        width = stored.nbytes // len(stored)
        runs = shards.row_groups([width] * len(stored))
        with pq.ParquetWriter(
            sink, stored.schema, use_dictionary=False, write_statistics=False, **page_checksums.WRITE
        ) as writer:
            for run in runs:
                writer.write_table(stored.slice(run.start, len(run)), row_group_size=len(run))
        content = sink.getvalue().to_pybytes()
        (dataset / path).write(content)
        groups = tuple(RowGroup(rows=len(run), bytes=len(run) * width) for run in runs)
        file = DataFile(name=path.rpartition("/")[2], size=len(content), rows_digest=digest, row_groups=groups)
        yield pa.RecordBatch.from_pydict({"path": [path], "file": [file.model_dump_json()]})


def _pieces(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Cut batches wherever the rows' file changes."""
    for batch in batches:
        start = 0
        for _, run in itertools.groupby(batch["file"].to_pylist()):
            rows = sum(1 for _ in run)
            yield batch.slice(start, rows)
            start += rows


def _digest(*columns: pa.Array) -> str:
    digest = hashlib.sha256()
    for column in columns:
        digest.update(column.buffers()[1])
    return digest.hexdigest()


def _as_bytes(values: object, kind: type[np.generic], rows: int) -> pa.Array:
    data = np.asarray(values, kind).tobytes()
    return pa.FixedSizeBinaryArray.from_buffers(pa.binary(len(data) // rows), rows, [None, pa.py_buffer(data)])
