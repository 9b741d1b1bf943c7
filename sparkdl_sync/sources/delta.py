"""Finds the files of a Delta table's current version, with the deltalake library."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from sparkdl_sync.errors import UsageError, first_line
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.tree import Listing
from sparkdl_sync.sources.table_formats import DELTA, through_spark
from sparkdl_sync.storage import Location, locate

if TYPE_CHECKING:
    from deltalake import DeltaTable

# Column mapping and deletion vectors are often enabled and not used, so their use is checked apart.
_HARMLESS_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
_LOG_ENTRY = re.compile(r"_delta_log/(\d{20})\.[^/]*(?:json|parquet)")


class AddedFile(NamedTuple):
    """A current file, and the values of the columns that the table is partitioned by, which the file lacks."""

    file: File
    partition: dict[str, str | None]


class Snapshot(NamedTuple):
    """One version of a table."""

    files: list[AddedFile]
    schema: pa.Schema
    spark_schema: str  # the same, as Spark's JSON


def read_snapshot(tree: Listing) -> Snapshot:
    """Read the version that was current when a table's folder was listed."""
    root = tree.root
    try:
        import deltalake
    except ImportError:
        raise UsageError(
            f"{root} is a Delta table, and reading one needs the deltalake package. "
            'Install it with: pip install "deltalake>=1.7"'
        ) from None
    # The library reads a copy of the log, so it needs no access of its own to HDFS or an object store.
    with tempfile.TemporaryDirectory() as folder:
        _copy_log(tree, locate(folder))
        try:
            table = deltalake.DeltaTable(folder)
            actions = pa.table(table.get_add_actions())
        except (deltalake.exceptions.DeltaError, OSError) as error:
            reason = first_line(error)  # Rust's backtrace may follow.
            raise _unreadable(root, f"deltalake cannot read its log ({reason[:300]})") from None
        _require_plain_files(root, table, actions)
        if not actions.num_rows:
            raise UsageError(f"The Delta table {root} has no rows in its current version, {table.version()}.")
        partitions = _partitions(actions, table.metadata().partition_columns)
        schema = table.schema()
    files = _found(tree, actions["path"].to_pylist())
    return Snapshot(list(map(AddedFile, files, partitions)), pa.schema(schema.to_arrow()), schema.to_json())


def _copy_log(tree: Listing, copy: Location) -> None:
    """Copy the last checkpoint and the commits since."""
    versions = {file.path: int(match[1]) for file in tree.files if (match := _LOG_ENTRY.fullmatch(file.path))}
    first = 0
    if any(file.path == "_delta_log/_last_checkpoint" for file in tree.files):
        last_checkpoint = (tree.root / "_delta_log/_last_checkpoint").read_json().get("version")
        # It may have been written since the listing.
        if any(version == last_checkpoint and ".checkpoint." in path for path, version in versions.items()):
            first = int(last_checkpoint or 0)
    paths = [path for path, version in versions.items() if version >= first]
    paths += [file.path for file in tree.files if re.fullmatch(r"_delta_log/_sidecars/[^/]+", file.path)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda path: (copy / path).write((tree.root / path).read()), paths))


def _require_plain_files(root: Location, table: DeltaTable, actions: pa.Table) -> None:
    """Refuse a table whose rows are not simply those of its current files."""
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise _unreadable(root, "it uses column mapping")
    features = set(table.protocol().reader_features or ())
    if "deletionVectors" in features and not _shows_no_deletion_vector(actions):
        raise _unreadable(root, "it marks deleted rows in deletion vectors")
    if unknown := features - _HARMLESS_FEATURES:
        raise _unreadable(root, f"it uses {', '.join(sorted(unknown))}")


def _shows_no_deletion_vector(actions: pa.Table) -> bool:
    """Tell whether every file is known to be whole. A version of deltalake that omits the column cannot show that."""
    return "deletion_vector" in actions.column_names and actions["deletion_vector"].null_count == actions.num_rows


def _partitions(actions: pa.Table, names: Sequence[str]) -> list[dict[str, str | None]]:
    """Give each file's partition values, as text."""
    if not names:
        return [{}] * actions.num_rows
    values = actions["partition"].combine_chunks()
    rows: list[dict[str, str | None]] = pa.table({n: values.field(n).cast(pa.string()) for n in names}).to_pylist()
    return rows


def _found(tree: Listing, uris: Sequence[str]) -> list[File]:
    """Find the files that the log names. One that was committed during the listing is looked up by itself."""
    listed = {file.path: file for file in tree.files}
    files = []
    for uri in uris:
        path = unquote(uri)
        if re.match(r"/|\w+:/", path) or ".." in path.split("/"):
            raise _unreadable(tree.root, f"it names a file outside its folder, as a shallow clone does ({path})")
        if path in listed:
            files.append(listed[path])
        elif info := (tree.root / path).info():
            files.append(File(path, info.size, info.modified))
        else:
            raise UsageError(f"The Delta table {tree.root} lacks its file {path}. Copy the whole table again.")
    return files


def _unreadable(root: Location, reason: str) -> UsageError:
    return UsageError(f"The Delta table {root} cannot be read by its path: {reason}. {through_spark(DELTA, root)}")
