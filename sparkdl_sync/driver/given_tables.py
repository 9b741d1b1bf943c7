"""Opens whatever table a user gave. A small file is read here, and Spark reads all else."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.console import some
from sparkdl_sync.dataset import foreign
from sparkdl_sync.dataset.writing.table_split import other_ids
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources import csv_reader
from sparkdl_sync.sources.layouts import parquet
from sparkdl_sync.sources.partitions import InMemory, Partitions, Piece
from sparkdl_sync.sources.table import Table, from_pandas, is_pandas_frame, is_spark_frame
from sparkdl_sync.storage import Location, locate

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from sparkdl_sync.cluster.spark.executors import Executors

# It starts Spark, or finds the user's.
GetExecutors = Callable[[], "Executors"]
TableFormat = Literal["csv", "json", "orc", "parquet"]
# The driver reads files up to this size by itself. A compressed one counts five times.
MAX_LOCAL_BYTES = 32 * 2**20
_COMPRESSION = 5
_JSON = re.compile(r"\.(jsonl|ndjson|json)(\.gz)?$", re.IGNORECASE)
_TABLE_NAME = re.compile(r"\w+(\.\w+){0,2}")
_FILE_ENDINGS = ("csv", "tsv", "gz", "json", "jsonl", "orc", "parquet", "tar", "zip", "txt")
_PATHS_IN_A_TASK = 256


def lazy_executors(stack: contextlib.ExitStack, master: str | None, workers: int | None) -> GetExecutors:
    """Put off importing Spark, which is slow. Any that is started lasts as long as `stack`."""

    @functools.cache
    def executors() -> Executors:
        from sparkdl_sync.cluster.spark.executors import Executors

        return Executors(stack, master, [], workers or 1)

    return executors


def is_frame(data: object) -> bool:
    return is_spark_frame(data) or is_pandas_frame(data)


def may_be_in_catalog(data: object) -> bool:
    """Tell whether a text is no path that exists, and could name a table, as `sales.orders` does."""
    is_name = isinstance(data, str) and _TABLE_NAME.fullmatch(data) and data.rpartition(".")[2] not in _FILE_ENDINGS
    return bool(is_name) and not locate(str(data)).exists()


def locate_table(given: str) -> Location | str:
    """Give the place that a command names. A database's table, such as `sales.orders`, stays a name."""
    return given if "." in given and may_be_in_catalog(given) else locate(given)


def check_table(table: Location | str) -> None:
    """Refuse a path that holds no table. Only Spark can look a name up."""
    if isinstance(table, Location):
        require_table(table)


def format_of(location: Location) -> TableFormat | None:
    """Tell which kind of table a file or a folder is, if any."""
    if not location.exists():
        return None
    if files := _files_in(location):
        if all(csv_reader.is_csv(file.name) for file in files):
            return "csv"
        if all(_JSON.search(file.name) for file in files):
            return "json"
    listing = foreign.list_on_driver(location)
    if len(parquet.data_files(listing)) > len(listing.images()):
        return "parquet"
    return "orc" if any(file.path.lower().endswith(".orc") for file in listing.files) else None


def require_table(location: Location) -> TableFormat:
    """Refuse a path that holds no table."""
    if not location.exists():
        raise UsageError(f"There is no table at {location}.{location.suggestion()}")
    if kind := format_of(location):
        return kind
    files = [file.name for file in _files_in(location)]
    for is_part in (csv_reader.is_csv, _JSON.search):
        if any(map(is_part, files)):
            others = some([name for name in files if not is_part(name)])
            raise UsageError(f"{location} has {others} among its parts. Move that away, or start its name with _.")
    raise UsageError(
        f"{location} is not Parquet, ORC, CSV or JSON Lines. Give a table in one of those, or a DataFrame."
    )


def open_table(data: Any, known_columns: Sequence[str], executors: GetExecutors, *, keep_notes: bool = False) -> Table:
    """Open a DataFrame, a path or a table of Spark's catalog. Any of `known_columns` marks a CSV file's header."""
    if is_pandas_frame(data):
        return from_pandas(data)
    if is_spark_frame(data):
        return table_of(data)
    if may_be_in_catalog(data):
        if not executors().session().catalog.tableExists(data):
            raise UsageError(f"There is no table at {locate(data)}, or in Spark's catalog.{locate(data).suggestion()}")
        return table_of(executors().session().table(data))
    location = locate(data)
    kind = require_table(location)
    if kind == "csv":
        return _open_csv(location, known_columns, executors, keep_notes)
    return table_of(executors().read_parquet(location) if kind == "parquet" else executors().read(location, kind))


def partitions_of(pieces: Sequence[Piece], schema: pa.Schema, size: int, executors: GetExecutors) -> Partitions:
    """Read the pieces of some files here, or in Spark's tasks if the files are large."""
    if size <= MAX_LOCAL_BYTES:
        return InMemory.of((batch for piece in pieces for batch in piece()), schema)
    from sparkdl_sync.cluster.spark.partitions import OnSpark

    return OnSpark.of_pieces(executors().session(), pieces, schema)


def frame_of(table: Table, executors: GetExecutors) -> DataFrame:
    from sparkdl_sync.cluster.spark.partitions import OnSpark

    return OnSpark.of(executors().session(), table.partitions).frame()


def with_paths_scattered(table: Table, schema: Schema, executors: GetExecutors) -> Table:
    """Deal a table of paths out to Spark's tasks. It is small, and the files that it names are not."""
    sources = [column.source for column in schema.columns if column.reads_files]
    if not any(arrays.is_text(table.field(source).type) for source in sources):
        return table
    from sparkdl_sync.cluster.spark.partitions import OnSpark

    names = [table.field(source).name for source in schema.sources if table.has(source)]
    names += [name for name in other_ids(table, schema) if name not in names]
    partitions = OnSpark.of(executors().session(), table.partitions.select(names))
    rows = sum(partitions.results(lambda batches: sum(map(len, batches))))
    return replace(table, partitions=partitions.scattered(max(1, ceil_div(rows, _PATHS_IN_A_TASK))))


def table_of(frame: DataFrame) -> Table:
    from sparkdl_sync.cluster.spark.partitions import OnSpark

    return Table(OnSpark(frame))


def _files_in(location: Location) -> list[Location]:
    if not location.is_dir():
        return [location]
    return [
        location / name for name in sorted(entry.name for entry in location.list()) if not name.startswith(("_", "."))
    ]


def _open_csv(location: Location, known_columns: Sequence[str], executors: GetExecutors, keep_notes: bool) -> Table:
    files = _files_in(location)
    sizes = [(info.size if (info := file.info()) else 0, file.name.lower().endswith(".gz")) for file in files]
    size = sum(stored * (_COMPRESSION if is_compressed else 1) for stored, is_compressed in sizes)
    schema, pieces, decimal_mark = csv_reader.open_csv(
        files, known_columns, functools.partial(_mapped, size, executors), keep_notes=keep_notes
    )
    partitions = partitions_of(pieces, schema, size, executors)
    return Table(partitions, has_types=False, decimal_mark=decimal_mark, folder=str(location.parent))


def _mapped(size: int, executors: GetExecutors, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    if size <= MAX_LOCAL_BYTES or not items:
        return list(map(function, items))
    return executors().map("Reading", "parts", function, items, lambda _: 1)
