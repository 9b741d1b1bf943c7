"""What the driver does for `prepare`: plans the files from a listing, and describes what was written."""

from __future__ import annotations

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from sparkdl_sync.columns.image import spread_of
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.dataset.manifest import Manifest, Split
from sparkdl_sync.dataset.writing.images import HASH_DIGITS, Shard, WrittenShard
from sparkdl_sync.errors import UsageError
from sparkdl_sync.images.encode import Storing
from sparkdl_sync.schedule import draws, shards
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.layouts.labels import Labelled
from sparkdl_sync.storage import Location
from sparkdl_sync.text import storable

Splits = Mapping[str, Sequence[File]]


def shuffled(files: Sequence[File], seed: int) -> list[File]:
    """Shuffle files into an order that does not depend on the one they came in, even where two share a name."""
    files = sorted(files, key=lambda file: (file.path, file.label or "", file.size, file.stamp))
    return [files[i] for i in draws.shuffled_names((file.path for file in files), seed, "rows")]


def write_plan(
    plan: Location, splits: Splits, classes: Sequence[str], storing: Storing, root: Location, prefix: str = "part-"
) -> list[Shard]:
    """Cut the splits into shards, and write a line for each: its files in order, labelled by class index."""
    planned: list[Shard] = []
    index = {name: str(number) for number, name in enumerate(classes)}
    # A JPEG takes about a quarter of a byte a pixel.
    most = storing.max_side**2 // 4 if storing.max_side else sys.maxsize

    def lines() -> Iterator[bytes]:
        offset = 0
        for split, files in splits.items():
            if not files:
                continue
            for number, run in enumerate(shards.files([min(file.size, most) for file in files])):
                rows = [
                    file._replace(label=index.get(file.label or ""), others="") for file in files[run.start : run.stop]
                ]
                line = json.dumps(rows).encode() + b"\n"
                key = hashlib.sha256(ascii((storing, root)).encode() + line).hexdigest()
                planned.append(Shard(split, f"{prefix}{number:05d}.parquet", len(run), offset, len(line), key))
                offset += len(line)
                yield line

    plan.write(lines())
    return planned


def stored_files(splits: Splits, written: Sequence[WrittenShard], split: str) -> Iterator[tuple[File, str, str]]:
    """Yield each of a split's files that was stored, with its hash and the name of its Parquet file."""
    planned = iter(splits[split])
    for shard in (shard for shard in written if shard.split == split):
        for start, file in zip(range(0, len(shard.hashes), HASH_DIGITS), planned, strict=False):
            if shard.file and shard.hashes[start] != "-":
                yield file, shard.hashes[start : start + HASH_DIGITS], shard.file.name


def split_of(written: Sequence[WrittenShard], name: str, classes: int) -> Split:
    """Describe the shards of one split."""
    own = [shard for shard in written if shard.split == name]
    counts = sum((shard.class_rows for shard in own), Counter[int]())
    files = tuple(shard.file for shard in own if shard.file)
    return Split(rows=counts.total(), class_rows=tuple(counts[label] for label in range(classes)), files=files)


def duplicates(splits: Splits, written: Sequence[WrittenShard]) -> list[tuple[str, str]]:
    """List each validation image whose bytes are also a training image's, with that one."""

    def hashed(split: str) -> Iterator[tuple[str, str]]:
        return ((digits, file.path) for file, digits, _ in stored_files(splits, written, split))

    validating = list(hashed("val"))
    wanted = {digits for digits, _ in validating}
    trained = {digits: path for digits, path in hashed("train") if digits in wanted}
    return sorted((storable(path), storable(trained[digits])) for digits, path in validating if digits in trained)


def allowed_skips(images: int, max_skipped: float | None) -> int:
    """Count the images that may be unreadable: by default 2%, or in a small source 20 but at most a quarter."""
    if max_skipped is None:
        return max(images // 50, min(20, images // 4))
    return int(images * max_skipped + 1e-9)


def build_manifest(
    written: Sequence[WrittenShard],
    found: Labelled,
    classes: Sequence[str],
    storing: Storing,
    seed: int,
    duplicates: int,
    group: str | None,
) -> Manifest:
    """Describe the dataset that the shards make."""
    splits = {}
    for name in dict.fromkeys(["train", "val", *(shard.split for shard in written)]):
        splits[name] = split_of(written, name, len(classes))
        if not splits[name].rows:
            raise UsageError(
                f"The {name} split would be empty. Give each class at least two different, readable images."
            )
    names = tuple(map(storable, classes))
    # Row groups count because the data order depends on them.
    content = [
        names,
        [shard.digest for shard in written],
        {name: split.group_rows for name, split in splits.items()},
        [storing.exif_orientation, storing.max_side],
    ]
    sides = (side for shard in written if shard.split == "train" for side in shard.sides.elements())
    readable = tuple(found.names.get(name, storable(name)) for name in classes)
    image = {
        "sides": spread_of(sides),
        "exif_orientation": storing.exif_orientation,
        "max_side": storing.max_side,
        "is_grey": storing.keep_grey,
    }
    return Manifest(
        fingerprint=hashlib.sha256(json.dumps(content).encode()).hexdigest(),
        seed=seed,
        schema=Schema.of_images(names, image, has_ids=True),
        duplicates=duplicates,
        group=group,
        class_names=None if readable == names else readable,
        source=storable(found.description),
        skipped=sum(len(shard.skipped) for shard in written),
        splits=splits,
    )
