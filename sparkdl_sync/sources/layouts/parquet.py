"""Parquet files of images: Hugging Face's, Petastorm's, or any other."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_sync.columns.image import image_in
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources import delta, image_columns, other_columns, petastorm_schema, table_formats
from sparkdl_sync.sources.index.archives import require_no_bomb
from sparkdl_sync.sources.index.file import WHOLE, File, opened
from sparkdl_sync.sources.index.spool import Spool
from sparkdl_sync.sources.index.tree import Listing, Tree
from sparkdl_sync.sources.layouts.labels import (
    Hints,
    Labelled,
    by_split,
    numbered,
    numbered_by_file,
    split_in,
    split_of_row,
)
from sparkdl_sync.storage import Location, locate

OPTIONS = ("--image-column", "--label-column")
_ROW_OVERHEAD_BYTES = 100
_NULL = "__HIVE_DEFAULT_PARTITION__"


def recognise(tree: Tree, hints: Hints) -> Labelled | None:
    """Find the images and labels in a source's Parquet, if it has any."""
    if not data_files(tree) or _is_about_images_beside_it(tree, hints):
        return None
    files, schema = current_files(tree)
    columns, names = describe(tree, files, hints, OPTIONS, schema)
    # A table's log and the files of its earlier versions are not reported as left out.
    tree.consulted.update(file.path for file in tree.files if _is_metadata(file))
    tree.consulted.update(file.path for file in data_files(tree))
    contents = zip(files, tree.open_all(files, functools.partial(_rows, columns, tree.root)), strict=True)
    splits = by_split((row.split or split_in(file.path, columns.label), row) for file, rows in contents for row in rows)
    found = Labelled(f"Parquet, with images in {columns.image} and labels in {columns.label}", splits)
    found.other_columns = columns.others
    return numbered(found, names, files[0].path) if names else numbered_by_file(found, tree)


def data_files(tree: Listing) -> list[File]:
    """List the Parquet files that are not metadata. They may include a table's earlier versions."""
    files = [file for file in tree.files if file.path.lower().endswith((".parquet", ".parq"))]
    return sorted(file for file in files if not _is_metadata(file))


def current_files(tree: Listing) -> tuple[list[File], pa.Schema | None]:
    """Give the files that hold the current rows, and the schema if a table's log has one."""
    table = table_formats.identify(tree)
    if table is table_formats.DELTA:
        snapshot = delta.read_snapshot(tree)
        return sorted(_named_by_partition(tree.root, added) for added in snapshot.files), snapshot.schema
    if table is table_formats.STREAM:
        committed = table_formats.committed_names(tree.root)
        if files := [file for file in data_files(tree) if file.name in committed]:
            return files, None
        raise UsageError(f"The stream that writes {tree.root} has committed no rows. Wait for its first batch.")
    return data_files(tree), None


def _named_by_partition(root: Location, added: delta.AddedFile) -> File:
    """Name a file by its partition's values, as Spark would. Delta keeps them in its log, and may use any folders."""
    file = added.file
    folders = file.path.split("/")[:-1]
    if len(folders) == len(added.partition) and partition_values(file) == added.partition:
        return file
    folders = [f"{name}={_NULL if value is None else quote(value, safe='')}" for name, value in added.partition.items()]
    return file._replace(path="/".join([*folders, file.name]), container=str(root / file.path))


def _is_metadata(file: File) -> bool:
    return any(part.startswith("_") for part in file.path.split("/"))


def _is_about_images_beside_it(tree: Tree, hints: Hints) -> bool:
    """Tell whether the Parquet is only a stray among images, with no images and labels of its own."""
    files = data_files(tree)
    if hints.layout is not None or len(tree.images()) <= len(files):
        return False
    try:
        describe(tree, files, hints, OPTIONS)
    except UsageError:
        return True
    return False


def describe(
    tree: Listing, files: Sequence[File], hints: Hints, options: tuple[str, str], table_schema: pa.Schema | None = None
) -> tuple[image_columns.ImageColumns, Mapping[int, str]]:
    """Give the columns, and the names of the classes if the files have them."""
    # Hugging Face keeps versions of a dataset, such as other sizes, in folders side by side.
    folders = [posixpath.dirname(file.path).split("/") for file in files]
    versions = sorted({"/".join(p for p in parts if "=" not in p and not split_in(p)) for parts in folders})
    if len(versions) > 1:
        raise UsageError(f"{tree.root} has Parquet in both ./{versions[0]} and ./{versions[1]}. Give one of them.")
    schema = read_schema(tree, files, table_schema)
    coded: Sequence[str] = ()
    if hints.image_column is None and (metadata := tree.named("_common_metadata")):
        content = tree.read(metadata[0], petastorm_schema.MAX_BYTES)
        coded = petastorm_schema.image_columns(content, tree.root / metadata[0].path, options[0])
    columns = image_columns.choose_columns(schema, tree.root, hints.image_column, hints.label_column, options, coded)
    return columns, image_columns.class_names(schema, columns.label)


def read_schema(tree: Listing, files: Sequence[File], table_schema: pa.Schema | None) -> pa.Schema:
    """Give the columns of the first training file, and those that only its folders or the table's log name."""
    first = next((file for file in files if split_in(file.path) in (None, "train")), files[0])
    with opened(first, tree.root) as stream, readable(first):
        schema = pq.ParquetFile(stream).schema_arrow
    for name in partition_values(first).keys() - set(schema.names):
        schema = schema.append(pa.field(name, pa.string()))
    for field in table_schema or ():
        if field.name not in schema.names:  # It was added after the first file was written.
            schema = schema.append(field)
    return schema


def partition_values(file: File) -> dict[str, str | None]:
    """Give the values that Spark keeps in a file's folder names, such as label=cat."""
    pairs = (part.split("=", 1) for part in file.path.split("/")[:-1] if "=" in part)
    return {name: None if value == _NULL else unquote(value) for name, value in pairs}


@contextlib.contextmanager
def readable(file: File) -> Iterator[None]:
    """Within the block, report damaged Parquet by its file's name."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise UsageError(f"{file.path} is not readable Parquet ({error}). Download or copy it again.") from None


def spooled(
    row: Mapping[str, Any], columns: image_columns.ImageColumns, root: Location, spool: Spool, place: str | None
) -> File:
    """Turn a row into a file, keeping its bytes in the spool. A nameless row is named by `place`, or by content."""
    content, path = image_in(row.get(columns.image))
    label = image_columns.label_in(row.get(columns.label))
    split = split_of_row(row.get(columns.split or ""))
    name = path or row.get(columns.name or "") or place or hashlib.sha256(content or b"").hexdigest()[:20]
    others = other_columns.joined(map(row.get, columns.others))
    if content is not None:
        return spool.add(name, content, label, split)._replace(others=others)
    if not path:
        return File(name, 0, label=label, fault="the image is null", split=split, others=others)
    home = locate(path) if ":/" in path else root / path
    if (info := home.info()) is None:
        return File(name, 0, label=label, fault="No such file or directory", split=split, others=others)
    return File(name, info.size, info.modified, str(home), label=label, split=split, others=others)


def _rows(
    columns: image_columns.ImageColumns, root: Location, file: File, stream: BinaryIO, spool: Spool
) -> Iterator[File]:
    with readable(file):
        parquet = pq.ParquetFile(stream, buffer_size=2**20)
        metadata = parquet.metadata
        fixed = partition_values(file)
        require_no_bomb(file, sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups)))
        image_columns.require_column(columns.image, parquet.schema_arrow.names, file.path)
        stored = [name for name in columns.wanted() if name in parquet.schema_arrow.names]
        batches: Iterable[pa.RecordBatch] = parquet.iter_batches(64, columns=stored, use_threads=False)
        unpacked = 0
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            found = spooled(fixed | row, columns, root, spool, f"{file.path}#{number}")
            # A dictionary or a run can stand for any number of rows.
            unpacked += _ROW_OVERHEAD_BYTES
            if found.offset != WHOLE:
                unpacked += found.size
            require_no_bomb(file, unpacked)
            yield found
