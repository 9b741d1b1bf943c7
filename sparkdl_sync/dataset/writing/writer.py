"""What an executor does for `prepare`: reads, checks and writes the images of one Parquet file."""

from __future__ import annotations

import hashlib
import io
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ValidationError

from sparkdl_sync.dataset import integrity, page_checksums
from sparkdl_sync.dataset.manifest import DataFile, RowGroup
from sparkdl_sync.dataset.petastorm_metadata import SCHEMA
from sparkdl_sync.images import encode
from sparkdl_sync.images.decode import UnreadableImageError
from sparkdl_sync.schedule import shards
from sparkdl_sync.sources.index import spool
from sparkdl_sync.sources.index.file import File, Unreadable, read_files
from sparkdl_sync.storage import Location
from sparkdl_sync.text import storable

HASH_DIGITS = 16
_PAGE_BYTES = 2**19


@dataclass(frozen=True)
class Shard:
    """One Parquet file to write. Its images are a line of the plan, so that a task stays small."""

    split: str
    name: str
    rows: int
    offset: int
    length: int
    key: str  # of all that decides its content


class Written(BaseModel):
    """What the driver learns of a shard. It holds no image bytes."""

    key: str
    split: str
    file: DataFile | None = None
    digest: str = ""
    hashes: str = ""  # of each planned row's original bytes, end to end; dashes for one that was skipped
    class_rows: Counter[int] = Counter()
    sides: Counter[int] = Counter()
    converted: int = 0
    skipped: list[tuple[str, str]] = []


@dataclass(frozen=True)
class Writer:
    """Writes shards. A file depends on its shard alone, so a task that Spark runs twice writes it twice, alike."""

    root: Location
    plan: Location
    dataset: Location
    storing: encode.Storing

    def __call__(self, shard: Shard) -> Written:
        self._receipt(shard).remove()
        with self.plan.open() as plan:
            plan.seek(shard.offset)
            files = spool.decode(plan.read(shard.length))
        written, rows = self._rows(shard, files)
        if rows:
            written.file = _write_parquet(self.dataset / shard.split / shard.name, rows, written.digest)
        self._receipt(shard).write(written.model_dump_json().encode())
        return written

    def earlier(self, shard: Shard) -> Written | None:
        """Give what an interrupted `prepare` wrote for the same shard, if it can be kept."""
        try:
            written = Written.model_validate_json(self._receipt(shard).read())
        except (FileNotFoundError, ValidationError):
            return None
        info = (self.dataset / shard.split / shard.name).info()
        whole = written.file is None or (info is not None and info.size == written.file.size)
        # What could not be read may have been put right since.
        return written if written.key == shard.key and whole and not written.skipped else None

    def _receipt(self, shard: Shard) -> Location:
        return self.plan.parent / "written" / f"{shard.split}-{shard.name}.json"

    def _rows(self, shard: Shard, files: Sequence[File]) -> tuple[Written, list[tuple[str, bytes, int]]]:
        written = Written(key=shard.key, split=shard.split)
        hashes = ["-" * HASH_DIGITS] * len(files)
        rows: dict[int, tuple[str, bytes, int]] = {}
        for index, raw in read_files(files, self.root):
            name = storable(files[index].path)
            try:
                if isinstance(raw, Unreadable):
                    raise UnreadableImageError(raw.reason)
                content, side = encode.stored(raw, self.storing)
            except UnreadableImageError as error:
                written.skipped.append((name, storable(str(error))))
                continue
            label = int(files[index].label or 0)
            rows[index] = (name, content, label)
            hashes[index] = hashlib.sha256(raw).hexdigest()[:HASH_DIGITS]
            written.sides[side] += 1
            written.class_rows[label] += 1
            if content is not raw:
                written.converted += 1
        digest = hashlib.sha256()
        for index in sorted(rows):
            name, _, label = rows[index]
            digest.update(name.encode() + struct.pack("<bq", 0, label) + hashes[index].encode())
        written.digest = digest.hexdigest()
        written.hashes = "".join(hashes)
        return written, [rows[index] for index in sorted(rows)]


def is_mostly_grey(root: Location, files: Sequence[File]) -> bool:
    """Tell whether more than half of some images are stored as grey."""
    kinds = [encode.plain_channels(raw) for _, raw in read_files(files, root) if isinstance(raw, bytes)]
    return 2 * kinds.count(1) > len(kinds)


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


def _write_parquet(file: Location, rows: list[tuple[str, bytes, int]], digest: str) -> DataFile:
    """Write a row group at a time, and in small pages, because memory that is used again is far quicker than new."""
    sizes = [len(image) for _, image, _ in rows]
    sink = _Sink()
    runs = shards.row_groups(sizes)

    def content() -> Iterator[bytes]:
        with pq.ParquetWriter(
            sink,
            SCHEMA.with_metadata({integrity.DIGEST_KEY: digest}),
            # Images are compressed already, and their minimum and maximum would only bloat the footer.
            compression={"id": "snappy", "image": "none", "label": "snappy"},
            use_dictionary=False,
            write_statistics=["label"],
            write_batch_size=max(1, _PAGE_BYTES * len(sizes) // sum(sizes)),
            **page_checksums.WRITE,
        ) as writer:
            for run in runs:
                names, images, labels = map(list, zip(*rows[run.start : run.stop], strict=True))
                # Arrow's own builder would grow its buffer, and so copy the images again and again.
                ends = pa.py_buffer(np.cumsum([0, *map(len, images)], dtype=np.int32))
                joined = pa.Array.from_buffers(pa.binary(), len(run), [None, ends, pa.py_buffer(b"".join(images))])
                writer.write_table(pa.table([names, joined, labels], schema=SCHEMA), row_group_size=len(run))
                yield from sink.take()
        yield from sink.take()

    # Only a whole write can be repeated when a remote store fails.
    file.write(content() if file.is_local else b"".join(content()))
    groups = tuple(RowGroup(rows=len(run), bytes=sum(sizes[run.start : run.stop])) for run in runs)
    sha256 = sink.digest.hexdigest()
    return DataFile(name=file.name, size=sink.size, sha256=sha256, rows_digest=digest, row_groups=groups)
