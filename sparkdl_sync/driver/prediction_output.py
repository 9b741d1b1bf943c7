"""The files that `predict` writes, and how they are recognised later."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from sparkdl_sync.storage import Location
from sparkdl_sync.storage.replacing import Output, OwnPaths, head

if TYPE_CHECKING:
    import pyarrow as pa

NAMES = ("prediction", "probability", "error")
WORK_MARKER = "begun"
# Every path in the hidden folder that predictions are made in: the result, Spark's, and the source's index.
WORK_PATH = re.compile(rf"{WORK_MARKER}|out|(out|scored|[0-9a-f]{{24,32}})/.*", re.DOTALL)

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_SPARK_PART = re.compile(rf"part-\d+-(?P<job>{_UUID})[-.]c\d+(-{_UUID})?(\.\w+)?\.parquet")
_CSV_BYTES_READ = 2**20
_CSV_ROWS_AT_ONCE = 4096


def as_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[bytes]:
    """Encode any predictions, a few thousand rows at a time."""

    def text(cell: Any) -> Any:
        """Keep a cell as text if a spreadsheet would run it as a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    remaining = iter(rows)
    some = [header]
    while some:
        buffer = io.StringIO()
        csv.writer(buffer).writerows(map(text, row) for row in some)
        yield buffer.getvalue().encode()
        some = list(islice(remaining, _CSV_ROWS_AT_ONCE))


def schema_for_files(*, is_embedding: bool = False) -> pa.Schema:
    """Give the columns of the results for image files."""
    import pyarrow as pa

    if is_embedding:
        return pa.schema({"id": pa.string(), "embedding": pa.list_(pa.float32()), "error": pa.string()})
    return pa.schema(zip(["id", *NAMES], [pa.string(), pa.string(), pa.float64(), pa.string()], strict=True))


def _is_own_file(file: Location) -> bool:
    if head(file, 4) != b"PAR1":
        return _is_own_csv(head(file, _CSV_BYTES_READ))
    schema = _stored_schema(file)
    # A table that was saved again by pandas or Spark has their metadata.
    return schema is not None and schema.equals(schema_for_files()) and not schema.metadata


def _is_own_csv(start: bytes) -> bool:
    """Recognise our CSV: our columns come last, lines end in CR LF, and no row has a prediction and an error."""
    whole_lines = start.rpartition(b"\r\n")[0].decode(errors="replace")
    rows = csv.reader(io.StringIO(whole_lines, newline=""))
    try:
        header = next(rows, [])
    except csv.Error:
        return False
    added = _added_columns(header)
    if not added:
        return False
    try:
        return not any(row[-len(added)] and row[-1] for row in rows if len(row) == len(header))
    except csv.Error:
        return True  # A cell is longer than the csv module reads, and the rows before it were ours.


def _own_paths(folder: Location) -> OwnPaths | None:
    """Give the test for the paths of our table. One job wrote it, so its files share an id and a schema."""
    parts = {info.name: match["job"] for info in folder.list() if (match := _SPARK_PART.fullmatch(info.name))}
    if not parts:
        return None
    first = min(parts)
    schema = _stored_schema(folder / first)
    added = _added_columns(schema.names) if schema else ()
    if schema is None or not added:
        return None
    # `Run.transform` gives a vector as the probability, and a table of that is the user's own.
    types = {"probability": "double", "embedding": "list<element: float>", "error": "string"}
    if any(str(schema.field(name).type) != types[name] for name in added if name in types):
        return None
    return lambda path: path == "_SUCCESS" or parts.get(path) == parts[first]


def _added_columns(names: Sequence[str]) -> tuple[str, ...]:
    """Give the columns that scoring adds, if `names` end with them. A regression has no probability."""
    for added in (NAMES, ("prediction", "error"), ("embedding", "error")):
        if tuple(names[-len(added) :]) == added:
            return added
    return ()


def _stored_schema(file: Location) -> pa.Schema | None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with file.open() as stream:
        try:
            return pq.read_schema(stream)
        except pa.ArrowException:
            return None


def _own_work_paths(folder: Location) -> OwnPaths | None:
    return WORK_PATH.fullmatch if (folder / WORK_MARKER).exists() else None


PREDICTIONS = Output("a table of predictions", _is_own_file, _own_paths)
WORK = Output("an unfinished table of predictions", own_paths=_own_work_paths)
