"""What an executor does for `prepare`: reads, checks and writes the images of one Parquet file."""

from __future__ import annotations

import hashlib
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from sparkdl_sync.columns.encoder import Rows
from sparkdl_sync.columns.schema import ID, LABEL, Schema
from sparkdl_sync.dataset.manifest import DataFile
from sparkdl_sync.dataset.writing.files import write_file
from sparkdl_sync.images import encode
from sparkdl_sync.images.decode import UnreadableImageError
from sparkdl_sync.sources.index import spool
from sparkdl_sync.sources.index.file import File, Unreadable, read_files
from sparkdl_sync.storage import Location
from sparkdl_sync.text import storable

HASH_DIGITS = 16


@dataclass(frozen=True)
class Shard:
    """One Parquet file to write. Its images are a line of the plan, so that a task stays small."""

    split: str
    name: str
    rows: int
    offset: int
    length: int
    key: str  # of all that decides its content


class WrittenShard(BaseModel):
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
class ShardWriter:
    """Writes shards. A file depends on its shard alone, so a task that Spark runs twice writes it twice, alike."""

    root: Location
    plan: Location
    dataset: Location
    storing: encode.Storing
    least_groups: int = 1  # in a file

    def __call__(self, shard: Shard) -> WrittenShard:
        self._receipt(shard).remove()
        with self.plan.open() as plan:
            plan.seek(shard.offset)
            files = spool.decode(plan.read(shard.length))
        written, rows = self._rows(shard, files)
        if rows:
            written.file = _write_parquet(
                self.dataset / shard.split / shard.name, rows, written.digest, self.least_groups
            )
        self._receipt(shard).write(written.model_dump_json().encode())
        return written

    def earlier(self, shard: Shard) -> WrittenShard | None:
        """Give what an interrupted `prepare` wrote for the same shard, if it can be kept."""
        try:
            written = WrittenShard.model_validate_json(self._receipt(shard).read())
        except (FileNotFoundError, ValidationError):
            return None
        info = (self.dataset / shard.split / shard.name).info()
        whole = written.file is None or (info is not None and info.size == written.file.size)
        # What could not be read may have been put right since.
        return written if written.key == shard.key and whole and not written.skipped else None

    def _receipt(self, shard: Shard) -> Location:
        return self.plan.parent / "written" / f"{shard.split}-{shard.name}.json"

    def _rows(self, shard: Shard, files: Sequence[File]) -> tuple[WrittenShard, list[tuple[str, bytes, int]]]:
        written = WrittenShard(key=shard.key, split=shard.split)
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
            hashes[index] = hash_of(raw)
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


def hash_of(raw: bytes) -> str:
    """Stand for an image's original bytes."""
    return hashlib.sha256(raw).hexdigest()[:HASH_DIGITS]


def is_mostly_grey(root: Location, files: Sequence[File]) -> bool:
    """Tell whether more than half of some images are stored as grey."""
    kinds = [encode.plain_channels(raw) for _, raw in read_files(files, root) if isinstance(raw, bytes)]
    return 2 * kinds.count(1) > len(kinds)


def _write_parquet(file: Location, rows: list[tuple[str, bytes, int]], digest: str, least_groups: int) -> DataFile:
    def row_group(run: range) -> Rows:
        ids, images, labels = map(list, zip(*rows[run.start : run.stop], strict=True))
        return {ID: pa.array(ids), "image": images, LABEL: pa.array(labels)}

    sizes = [len(image) for _, image, _ in rows]
    return write_file(file, Schema.of_images((), has_ids=True).arrow_schema(), sizes, row_group, digest, least_groups)
