"""Describes Parquet that we did not write, so that it can be trained on where it lies."""

from __future__ import annotations

import base64
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_sync.columns import hashing
from sparkdl_sync.columns.image import image_in, spread_of
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.dataset import integrity
from sparkdl_sync.dataset.manifest import DataFile, Foreign, Manifest, RowGroup, Split
from sparkdl_sync.dataset.writing import image_split
from sparkdl_sync.errors import UsageError
from sparkdl_sync.images.decode import Picture, UnreadableImageError
from sparkdl_sync.schedule import order
from sparkdl_sync.sources import image_columns, other_columns, table_formats
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.tree import Folder, Listing, walk
from sparkdl_sync.sources.layouts import parquet
from sparkdl_sync.sources.layouts.labels import Hints, class_order, split_in, split_of_row, usual_spellings
from sparkdl_sync.storage import Location

_OPTIONS = ("data.image_column=NAME", "data.label_column=NAME")
_VAL_FRACTION = 0.1
_READERS = 16
_ROWS_READ_AT_ONCE = 64
_SAMPLED_IMAGES = 16
_SAMPLED_BYTES = 2**16
_MOST_WITHOUT_PARQUET = 2000
# Rows that clump more than this are sorted by class.
MOST_CLUMPING = 1.3


class _LabelledGroup(NamedTuple):
    file: File
    bytes: int
    labels: list[str | None]
    splits: list[str | None]  # None for a row that is not used
    sha256: str | None  # of its whole file, in a small dataset
    sample: str | None  # a digest of some of its images' bytes, in a large one

    def labels_of(self, split: str) -> list[str | None]:
        return [label for label, name in zip(self.labels, self.splits, strict=True) if name == split]


def describe(
    dataset: Location, image_column: str | None, label_column: str | None, *, former_split: bool = False
) -> tuple[Location, Manifest] | None:
    """Give the folder that the files are named from, and their manifest. A path with no Parquet gives None.

    With `former_split`, rows are held out by their numbers, as they were for a run of an earlier release.
    """
    tree = list_on_driver(dataset)
    if not parquet.data_files(tree):
        return None
    files, schema = parquet.current_files(tree)
    columns, names = parquet.describe(tree, files, Hints(None, image_column, label_column), _OPTIONS, schema)
    is_small = sum(file.size for file in files) <= integrity.SMALL_BYTES
    with ThreadPoolExecutor(_READERS) as pool:
        by_file = pool.map(lambda file: _groups(tree.root, file, columns, hash_whole=is_small), files)
        groups = [group for some in by_file for group in some]
    respelt = usual_spellings(Counter(label for group in groups for label in group.labels if label is not None))
    for group in groups if respelt else ():
        group.labels[:] = [label and respelt.get(label, label) for label in group.labels]
    present = {name for group in groups for name in group.splits}
    if "train" not in present:
        raise UsageError(f"{dataset} has no labelled rows to train on. Give the folder that holds its training split.")
    kept_together = None
    if "val" not in present and "test" in present:
        for group in groups:
            group.splits[:] = ["val" if name == "test" else name for name in group.splits]
    elif "val" not in present:
        kept_together = _hold_out(groups, tree.root, columns, former_split=former_split)
    classes = class_order({label for group in groups for label in group.labels if label is not None}, names, dataset)
    labels = {label: index for index, label in enumerate(classes)}
    used = [name for name in ("train", "val", "test") if any(name in group.splits for group in groups)]
    splits = {name: _split(name, groups, labels, tree.root) for name in used}
    sides = _sides(tree.root, next(group.file for group in groups if "train" in group.splits), columns, dataset)
    identity = [columns.names(), [(g.file.path, g.file.size, g.bytes, g.labels, g.splits) for g in groups]]
    former = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    content = [former, classes, [group.sha256 or group.sample for group in groups]]
    manifest = Manifest(
        fingerprint=hashlib.sha256(json.dumps(content).encode()).hexdigest(),
        former_fingerprint=former,
        seed=0,
        schema=Schema.of_images(list(classes.values()), {"sides": spread_of(sides)}),
        source=f"Parquet that is read where it lies, with images in {columns.image} and labels in {columns.label}",
        group=kept_together,
        foreign=Foreign(
            image_column=columns.image,
            label_column=columns.label,
            labels=labels | {label: labels[usual] for label, usual in respelt.items()},
            clumping=clumping([Counter(group.labels_of("train")) for group in groups]),
        ),
        splits=splits,
    )
    return tree.root, manifest


def require_mixed(dataset: Location, manifest: Manifest) -> None:
    """Refuse rows that are grouped by class. Training shuffles only a few row groups at a time, unless they are few."""
    clumped = manifest.foreign is not None and manifest.foreign.clumping > MOST_CLUMPING
    if clumped and not order.shuffled_whole(manifest.splits["train"].group_bytes):
        raise UsageError(
            f"The rows of {dataset} are sorted or grouped by class, and it is too large to shuffle in memory, so "
            f"batches would hold too few classes. Write a shuffled copy with: sparkdl-sync prepare {dataset} DATASET"
        )


def canonical(table: pa.Table, file: DataFile, group: RowGroup, foreign: Foreign) -> pa.Table:
    """Give a row group's rows of one split, with the columns that our own datasets have."""
    taken = np.ones(len(table), bool)
    if group.taken is not None:
        taken = np.unpackbits(np.frombuffer(base64.b64decode(group.taken), np.uint8), count=len(table)).astype(bool)
    # Arrow cannot filter its view types, which deltalake writes, so the table is not filtered as a whole.
    images = table[foreign.image_column]
    if pa.types.is_struct(images.type):
        contents = [image_in(value.as_py())[0] for value in itertools.compress(images, taken)]
        images = pa.array(contents, pa.large_binary())
    else:
        images = images.cast(pa.large_binary())
        images = images if group.taken is None else images.filter(taken)
    labels = _values(table, File(file.name, 0), foreign.label_column, image_columns.label_in)
    indices = pa.array([foreign.labels[label or ""] for label in itertools.compress(labels, taken)], pa.int64())
    return pa.table({"image": images.fill_null(b""), "label": indices})


def list_on_driver(dataset: Location) -> Listing:
    """List a path on the driver. A table's earlier versions are listed too; see `parquet.current_files`."""
    info = dataset.info()
    if info is not None and not info.is_dir:
        tree = Listing(dataset.parent)
        tree.chosen = [File(dataset.name, info.size, info.modified)]
        tree.files += tree.chosen
        return tree
    # A folder of images is told at once, without listing them all.
    tree = Listing(dataset)
    seen = 0
    for file in walk(dataset, Folder("")):
        tree.files.append(file)
        if not table_formats.is_log(file.path):
            seen += 1
            if seen == _MOST_WITHOUT_PARQUET and not parquet.data_files(tree):
                break
    return tree


def _groups(
    root: Location, file: File, columns: image_columns.ImageColumns, *, hash_whole: bool
) -> list[_LabelledGroup]:
    groups = []
    with file.home(root).open() as stream, parquet.readable(file):
        sha256 = file.home(root).sha256() if hash_whole else None
        stored = pq.ParquetFile(stream)
        image_columns.require_column(columns.image, stored.schema_arrow.names, file.path)
        small = [name for name in (columns.label, columns.split) if name in stored.schema_arrow.names]
        for index in range(stored.num_row_groups):
            table = stored.read_row_group(index, columns=small)
            metadata = stored.metadata.row_group(index)
            labels = _values(table, file, columns.label, image_columns.label_in)
            named = _values(table, file, columns.split, split_of_row)
            usual = split_in(file.path, columns.label) or "train"
            splits = [None if label is None else name or usual for label, name in zip(labels, named, strict=True)]
            sample = None if hash_whole else _sample(stream, metadata, columns.image)
            groups.append(_LabelledGroup(file, metadata.total_byte_size, labels, splits, sha256, sample))
    return groups


def _sample(stream: BinaryIO, group: pq.RowGroupMetaData, image_column: str) -> str:
    """Digest the stored size of a row group's images, and some of their bytes."""
    chunks = [group.column(index) for index in range(group.num_columns)]
    images = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(f"{image_column}.")]
    largest = max(images, key=lambda chunk: chunk.total_compressed_size)
    size = largest.total_compressed_size
    start = largest.dictionary_page_offset or largest.data_page_offset
    stream.seek(start + max(0, size - _SAMPLED_BYTES) // 2)
    return f"{size} {hashlib.sha256(stream.read(min(size, _SAMPLED_BYTES))).hexdigest()}"


def _values(table: pa.Table, file: File, column: str | None, meaning: Callable[[Any], str | None]) -> list[str | None]:
    if column in table.column_names:
        return list(map(meaning, table[column].to_pylist()))
    return [meaning(parquet.partition_values(file).get(column or ""))] * table.num_rows


def _hold_out(
    groups: Sequence[_LabelledGroup], root: Location, columns: image_columns.ImageColumns, *, former_split: bool
) -> str | None:
    """Let a part of each class validate, and give the column whose rows were kept together."""
    rows = [(group, i) for group in groups for i, name in enumerate(group.splits) if name]
    labels = [group.labels[i] or "" for group, i in rows]
    if former_split:
        held = image_split.by_names([str(number) for number in range(len(rows))], labels, _VAL_FRACTION, 0)
    else:
        with ThreadPoolExecutor(_READERS) as pool:
            files = dict.fromkeys(group.file for group in groups)
            keys = np.concatenate(list(pool.map(lambda file: _keys(root, file, columns), files)), axis=1)
        contents, *others = keys[:, [bool(name) for group in groups for name in group.splits]]
        by_column = dict(zip(columns.others, others, strict=True))
        held = image_split.by_content(contents, labels, by_column, _VAL_FRACTION, 0)
    if not any(held.flags):
        raise UsageError(f"No class of {root} has two different rows, so none can be held out. Check {_OPTIONS[1]}.")
    for group, i in itertools.compress(rows, held.flags):
        group.splits[i] = "val"
    return held.group


def _keys(root: Location, file: File, columns: image_columns.ImageColumns) -> hashing.Hashes:
    """Read a whole file. Give the hashes of its images, and below them the keys of each column that may be an id."""
    contents = []
    others = []
    fixed = parquet.partition_values(file)
    with file.home(root).open() as stream, parquet.readable(file):
        stored = pq.ParquetFile(stream, buffer_size=2**20)
        names = [name for name in (columns.image, *columns.others) if name in stored.schema_arrow.names]
        for batch in stored.iter_batches(_ROWS_READ_AT_ONCE, columns=names, use_threads=False):
            for row in batch.to_pylist():
                content, path = image_in(row[columns.image])
                contents.append(hashing.of_bytes(content or ascii(path).encode()))
                others.append(other_columns.joined(map((fixed | row).get, columns.others)))
    return np.stack([np.array(contents, np.uint64), *other_columns.keys_in(others, columns.others).values()])


def _split(name: str, groups: Sequence[_LabelledGroup], labels: dict[str, int], root: Location) -> Split:
    files: dict[File, list[RowGroup]] = {}
    counts: Counter[str | None] = Counter()
    for group in groups:
        mask = np.array([split == name for split in group.splits], bool)
        counts.update(group.labels_of(name))
        taken = None if mask.all() else base64.b64encode(np.packbits(mask).tobytes()).decode()
        size = group.bytes * int(mask.sum()) // max(1, len(mask))
        files.setdefault(group.file, []).append(RowGroup(rows=int(mask.sum()), bytes=size, taken=taken))
    checksums = {group.file: group.sha256 for group in groups}
    kept = [
        DataFile(
            name=file.path,
            size=file.size,
            sha256=checksums[file],
            stamp=integrity.stamp(root, file.stamp),
            uri=file.container or None,
            row_groups=tuple(g.model_copy(update={"number": n}) for n, g in enumerate(row_groups) if g.rows),
        )
        for file, row_groups in files.items()
        if any(group.rows for group in row_groups)
    ]
    return Split(rows=counts.total(), class_rows=tuple(counts[label] for label in labels), files=tuple(kept))


def _sides(root: Location, file: File, columns: image_columns.ImageColumns, dataset: Location) -> list[int]:
    with file.home(root).open() as stream, parquet.readable(file):
        batches = pq.ParquetFile(stream, buffer_size=2**20).iter_batches(_SAMPLED_IMAGES, columns=[columns.image])
        contents = [image_in(value)[0] for value in next(batches).column(0).to_pylist()]
    fix = f"`sparkdl-sync prepare {dataset} DATASET` reads paths, and skips what is unreadable"
    if None in contents:
        raise UsageError(f"The column {columns.image} of {dataset} holds paths or nulls, not images. {fix}.")
    try:
        return [min(picture.height, picture.width) for picture in map(Picture, filter(None, contents))] or [1]
    except UnreadableImageError as error:
        raise UsageError(
            f"An image in the column {columns.image} of {dataset} is unreadable: {error}. {fix}."
        ) from None


def clumping(groups: Sequence[Counter[str | None]]) -> float:
    """Measure how much likelier a row is to share its class with another of its row group than with any other.

    Shuffled rows give about 1, however unbalanced the classes are. Sorted ones give up to the number of classes.
    """
    overall: Counter[str | None] = Counter()
    for group in groups:
        overall.update(group)
    everything = overall.total()
    lifts = 0.0
    rows = 0
    for group in groups:
        if (size := group.total()) > 1:
            for label, count in group.items():
                if overall[label] > 1:
                    lifts += count * (count - 1) / (size - 1) * (everything - 1) / (overall[label] - 1)
                    rows += count
    return lifts / rows if rows else 1.0
