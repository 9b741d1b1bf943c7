"""Opens a CSV table of any size, as people and spreadsheets save one. Every cell stays the text that the file has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from sparkdl_sync.console import count, say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.csv_header import read_header
from sparkdl_sync.sources.csv_notes import Part, without_totals, without_units
from sparkdl_sync.sources.csv_pieces import Piece
from sparkdl_sync.sources.csv_spans import Map, cut_between_rows, scan_files
from sparkdl_sync.storage import Location

PIECE_BYTES = 16 * 2**20
_EXTENSIONS = (".csv", ".tsv", ".csv.gz", ".tsv.gz")


class CsvTable(NamedTuple):
    """A table of strings, in which an empty cell is null."""

    schema: pa.Schema
    # In the files' order. Each can be pickled, streams batches of a bounded size, and refuses a faulty line.
    pieces: list[Callable[[], Iterator[pa.RecordBatch]]]
    decimal_mark: str  # only a hint: semicolons go with the decimal comma


def is_csv(name: str) -> bool:
    """Tell from a file's name whether it is a table of text."""
    return name.lower().endswith(_EXTENSIONS)


def open_csv(files: Sequence[Location], known_columns: Sequence[str], map_: Map, *, keep_notes: bool) -> CsvTable:
    """Open one file, or the parts of one table.

    Any of `known_columns`, in any letter case, marks the header. `map_(function, items)` makes the calls that read the
    files. Without `keep_notes`, a first row of units and a last row of totals are passed over.
    """
    parts = _parts(files, known_columns, map_)
    names = _column_names(parts, map_) if parts else ()
    parts = [[replace(piece, names=names) for piece in part] for part in parts]
    if keep_notes and len(names) == 1:
        parts = _with_empty_cells(parts, map_)
    if not any(next(piece.rows(), None) for part in parts for piece in part):
        where = files[0] if len(files) == 1 else files[0].parent
        raise UsageError(f"{where} has no rows below a header. Export the table again.")
    if titled := next((part[0] for part in parts if part[0].header.rows_above), None):
        say(f"Passed over {count(titled.header.rows_above, 'row')} above the header of {titled.span.file.name}.")
    if not keep_notes:
        parts = without_totals(without_units(parts), map_)
    schema = pa.schema([(name, pa.string()) for name in names])
    decimal_mark = "," if parts[0][0].header.delimiter == ";" else "."
    return CsvTable(schema, [piece for part in parts for piece in part], decimal_mark)


def _parts(files: Sequence[Location], known_columns: Sequence[str], map_: Map) -> list[Part]:
    """Give the pieces of each file that is not empty."""
    scanned = scan_files(files, PIECE_BYTES, map_)
    headers = map_(partial(read_header, list(known_columns)), [(file.file, file.encoding) for file in scanned])
    parts = []
    for file, header in zip(scanned, headers, strict=True):
        if header is not None:
            spans = cut_between_rows(file, header, map_)
            parts.append([Piece(span, file.encoding, header) for span in spans])
            _refuse_other_columns(parts[0][0], parts[-1][0])
    return parts


def _refuse_other_columns(first: Piece, other: Piece) -> None:
    for one, another in ((first, other), (other, first)):
        titles = {title.casefold() for title in another.header.titles}
        if extra := [title for title in one.header.titles if title and title.casefold() not in titles]:
            raise UsageError(
                f"{one.span.file} has columns that {another.span.file} lacks: {', '.join(extra)}. "
                "Give all parts of a table the same columns, or move one of the two files."
            )


def _column_names(parts: list[Part], map_: Map) -> tuple[str, ...]:
    """Name the columns as the first file does. An untitled one is kept only if it holds anything."""
    untitled = [piece for part in parts for piece in part if not all(piece.header.titles)]
    filled = set().union(*map_(_filled_untitled_columns, untitled)) if untitled else set()
    header = parts[0][0].header
    names = [name for name, title in zip(header.names, header.titles, strict=True) if title or name in filled]
    return (*names, *sorted(filled - set(names)))


def _filled_untitled_columns(piece: Piece) -> set[str]:
    untitled = {place for place, title in enumerate(piece.header.titles) if not title}
    empty = untitled
    for _, cells in piece.rows():
        empty = {place for place in empty if not cells[place].strip()}
        if not empty:
            break
    return {piece.header.names[place] for place in untitled - empty}


def _with_empty_cells(parts: list[Part], map_: Map) -> list[Part]:
    """Read the empty lines of a table of one column as cells, except those that end a file."""
    return [
        [replace(piece, blanks_until=last_line) for piece in part]
        for part, last_line in zip(parts, map_(_last_line_with_a_cell, parts), strict=True)
    ]


def _last_line_with_a_cell(part: Part) -> int:
    with suppress(UsageError):  # Reading the pieces in order names the first faulty line.
        for piece in reversed(part):
            if last := max((line for line, cells in piece.rows_below_header() if cells), default=0):
                return last
    return 0
