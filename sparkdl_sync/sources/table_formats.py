"""Decides whether a folder of Parquet is a table with a log, in which only some of the files hold current rows."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import unquote

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index.tree import Listing
from sparkdl_sync.storage import Location


class TableFormat(NamedTuple):
    """A kind of table with a log: how it is recognised, and the line with which Spark reads it."""

    name: str
    log: str  # a folder at the table's root, if every table has one of the same name
    sign: str  # a pattern for paths from the root that only such a table has
    spark_line: str


DELTA = TableFormat("a Delta table", "_delta_log", r"_delta_log/\d{20}\.", 'spark.read.format("delta").load({})')
STREAM = TableFormat("a stream's output", "_spark_metadata", r"_spark_metadata/\d+", "spark.read.parquet({})")
_FORMATS = (
    DELTA,
    STREAM,
    TableFormat(
        "an Iceberg table", "metadata", r"metadata/v\d+(\.gz)?\.metadata\.json", 'spark.read.format("iceberg").load({})'
    ),
    # Where an Iceberg table's versions are not simply numbered, only its catalog knows which is current.
    TableFormat(
        "an Iceberg table", "metadata", r"metadata/[^/]+\.metadata\.json", 'spark.table("CATALOG.DATABASE.TABLE")'
    ),
    TableFormat("a Hudi table", ".hoodie", r"\.hoodie/hoodie\.properties", 'spark.read.format("hudi").load({})'),
    TableFormat("a Paimon table", "snapshot", r"snapshot/snapshot-\d+$", 'spark.read.format("paimon").load({})'),
    TableFormat(
        "a transactional Hive table",
        "",
        r"(base_\d{7}|(delete_)?delta_\d{7}_\d{7})(_v?\d+)*/",
        'HiveWarehouseSession.session(spark).build().table("DATABASE.TABLE")',
    ),
)
_ANY_SIGN = re.compile("(?:^|/)(?:" + "|".join(f"(?P<f{n}>{kind.sign})" for n, kind in enumerate(_FORMATS)) + ")")
_IN_A_LOG = re.compile("(^|/)(_delta_log|_spark_metadata|[.]hoodie)/")


def identify(tree: Listing) -> TableFormat | None:
    """Give DELTA or STREAM if a listing is the whole of one, or None for plain Parquet. Refuse any other table."""
    found = _tables_in(file.path for file in tree.files)
    # A Delta table may have been converted from another format, or may publish itself in others too.
    for kind in (DELTA, STREAM):
        if ("", kind) in found and not tree.archives:
            return kind
    if found:
        path, kind = min(found)
        table = tree.root / path if path else tree.root
        if tree.archives:
            raise UsageError(f"An archive in {tree.root} holds {kind.name}. Unpack it, and give the table's folder.")
        raise _refusal(kind, table, f"{tree.root} holds {kind.name}, {table}" if path else f"{table} is {kind.name}")
    # Whoever names single files, which are listed without their folder, has chosen the rows.
    if not tree.chosen:
        for table, kind in _tables_around(tree.root):
            raise _refusal(kind, table, f"{tree.root} is part of {kind.name}, {table}")
    return None


def is_log(path: str) -> bool:
    """Tell whether a path lies within a table's log."""
    return bool(_IN_A_LOG.search(path))


def through_spark(kind: TableFormat, table: Location) -> str:
    """Say how to have Spark's own reader for a format give the rows."""
    line = kind.spark_line.format(json.dumps(str(table), ensure_ascii=False))
    return (
        f"Read it with Spark's reader for the format, and give the DataFrame to sds.fit, sds.prepare or "
        f"run.transform:\n  frame = {line}"
    )


def committed_names(stream: Location) -> set[str]:
    """Give the names of the files that Structured Streaming has committed. A batch that failed leaves others."""
    log = stream / STREAM.log
    names = [entry.name for entry in log.list() if re.fullmatch(r"\d+(\.compact)?", entry.name)]
    batches = {name: int(name.partition(".")[0]) for name in names}
    # A compact file repeats all the batches before it.
    first = max((batch for name, batch in batches.items() if name.endswith(".compact")), default=0)
    committed: set[str] = set()
    for name in (name for name, batch in batches.items() if batch >= first):
        try:
            version, *entries = (log / name).read().splitlines()
            if version != b"v1":
                raise ValueError(f"its version is {version[:20]!r}")
            committed.update(unquote(posixpath.basename(json.loads(entry)["path"])) for entry in entries)
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"Cannot read {log / name}: {error}. {through_spark(STREAM, stream)}") from None
    return committed


def _tables_in(paths: Iterable[str]) -> set[tuple[str, TableFormat]]:
    """Give the root and the format of each table that some paths show."""
    tables = set()
    for path in paths:
        if match := _ANY_SIGN.search(path):
            kind = next(kind for number, kind in enumerate(_FORMATS) if match[f"f{number}"])
            tables.add((path[: match.start()], kind))
    return tables


def _tables_around(folder: Location) -> Iterator[tuple[Location, TableFormat]]:
    """Yield the tables that a folder is within, the nearest first. A hidden folder is no part of a table."""
    folder = folder.resolved()
    while folder.parent != folder and not folder.name.startswith("."):
        paths = [f"{folder.name}/"]
        folder = folder.parent
        for log in (kind.log for kind in _FORMATS if kind.log):
            with contextlib.suppress(OSError):  # A user may have the right to read only what they named.
                paths += [f"{log}/{entry.name}" for entry in (folder / log).list()]
        yield from ((folder, kind) for _, kind in sorted(_tables_in(paths)))


def _refusal(kind: TableFormat, table: Location, what: str) -> UsageError:
    fix = through_spark(kind, table)
    if kind in (DELTA, STREAM):
        fix = f"Give {table} itself. Or {fix[0].lower()}{fix[1:]}"
    return UsageError(f"{what}. Its Parquet files may hold rows that were deleted or never committed. {fix}")
