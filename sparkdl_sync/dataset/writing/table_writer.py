"""What an executor does with a table's rows: writes them as the files of a dataset."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_sync.dataset import integrity, page_checksums
from sparkdl_sync.dataset.manifest import DataFile, RowGroup
from sparkdl_sync.schedule import shards
from sparkdl_sync.storage import Location


def write_files(
    dataset: Location, classes: Sequence[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Write rows that are sorted by `file`, which is a path in the dataset. Yield each file's description."""
    index = {name: number for number, name in enumerate(classes)}
    for path, table in by_file(batches):
        features = _as_bytes(table["features"].combine_chunks().flatten().to_numpy(), np.float32, len(table))
        if classes:
            values = [index[name] for name in table["label"].to_pylist()]
        else:
            values = table["label"].combine_chunks().flatten().to_numpy()
        labels = _as_bytes(values, np.float64, len(table))
        stored = pa.table({"features": features, "label": labels})
        yield write_file(dataset, path, stored, _digest(features, labels), [stored.nbytes // len(stored)] * len(stored))


def by_file(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[str, pa.Table]]:
    """Gather rows that are sorted by `file`, and yield each path with its rows."""
    for path, pieces in itertools.groupby(_pieces(batches), lambda piece: piece["file"][0].as_py()):
        yield path, pa.Table.from_batches(list(pieces))


def write_file(dataset: Location, path: str, rows: pa.Table, digest: str, sizes: Sequence[int]) -> pa.RecordBatch:
    """Write one file, whose rows have these sizes, and give its description."""
    stored = rows.replace_schema_metadata({integrity.DIGEST_KEY: digest})
    sink = pa.BufferOutputStream()
    runs = shards.row_groups(sizes)
    with pq.ParquetWriter(
        sink, stored.schema, use_dictionary=False, write_statistics=False, **page_checksums.WRITE
    ) as writer:
        for run in runs:
            writer.write_table(stored.slice(run.start, len(run)), row_group_size=len(run))
    content = sink.getvalue().to_pybytes()
    (dataset / path).write(content)
    groups = tuple(RowGroup(rows=len(run), bytes=sum(sizes[run.start : run.stop])) for run in runs)
    file = DataFile(name=path.rpartition("/")[2], size=len(content), rows_digest=digest, row_groups=groups)
    return pa.RecordBatch.from_pydict({"path": [path], "file": [file.model_dump_json()]})


def _pieces(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Cut batches wherever the rows' file changes."""
    for batch in batches:
        start = 0
        for rows in batch["file"].value_counts().field("counts").to_pylist():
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
