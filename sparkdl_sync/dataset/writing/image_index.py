"""Lists the source's file behind each row of a dataset of images, so that an update need not read it again."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_sync.columns.schema import ID, LABEL
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.dataset.writing import assemble
from sparkdl_sync.dataset.writing.images import WrittenShard, hash_of
from sparkdl_sync.sources.index.tree import Mapper
from sparkdl_sync.storage import Location
from sparkdl_sync.text import storable

NAME = "source.parquet"
_GROUP_ROWS = 32_768


class Entry(NamedTuple):
    path: str
    size: int
    stamp: float  # 0 if it is not known
    hash: str
    label: str
    split: str
    file: str  # empty for an image that has gone. One that validated stays listed, so that it never trains.


def entries_of(splits: assemble.Splits, written: Sequence[WrittenShard]) -> Iterator[Entry]:
    for split in splits:
        for file, digits, name in assemble.stored_files(splits, written, split):
            yield Entry(
                storable(file.path), file.size, float(file.stamp), digits, storable(file.label or ""), split, name
            )


def encoded(entries: Iterable[Entry]) -> bytes:
    """Make the file a row group at a time, so that the driver need not hold all the entries at once."""
    numbers = {"size": pa.int64(), "stamp": pa.float64()}
    schema = pa.schema([(name, numbers.get(name, pa.string())) for name in Entry._fields])
    content = io.BytesIO()
    left = iter(entries)
    with pq.ParquetWriter(content, schema, compression="zstd") as writer:
        while group := list(itertools.islice(left, _GROUP_ROWS)):
            columns = list(zip(*group, strict=True))
            writer.write_table(pa.table(columns, schema=schema))
    return content.getvalue()


def read(dataset: Location, manifest: Manifest, mapper: Mapper) -> list[Entry]:
    """Give a version's entries. Where it has no index, they are found from its rows."""
    if (index := manifest.own_folder(dataset) / NAME).exists():
        return list(map(Entry, *pq.ParquetFile(pa.BufferReader(index.read())).read().to_pydict().values()))
    classes = manifest.classes

    def of_file(place: Location) -> list[Entry]:
        with place.open() as stream:
            rows = (row for batch in pq.ParquetFile(stream).iter_batches(64) for row in batch.to_pylist())
            where = (place.parent.name, place.name)
            return [Entry(row[ID], 0, 0, hash_of(row["image"]), classes[row[LABEL]], *where) for row in rows]

    places = [dataset / name / file.name for name, split in manifest.splits.items() for file in split.files]
    return [entry for part in mapper("Indexing", "files", of_file, places, lambda _: 1) for entry in part]
