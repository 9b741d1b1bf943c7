"""Reads a table from CSV, as people and spreadsheets save one."""

from __future__ import annotations

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator

import pyarrow as pa

from sparkdl_sync.console import count, say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources import csv_values
from sparkdl_sync.storage import Location
from sparkdl_sync.text import decode_text

# The driver reads a file up to this size. Spark's own reader takes a larger one.
MAX_BYTES = 32 * 2**20
_EXTENSIONS = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_DELIMITERS = (",", ";", "\t", "|")
_LINES_BEFORE_HEADER = 50
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(r"-?((0|[1-9][0-9]{0,17})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_TOTALS = ("total", "totals", "grand total", "sum")


def is_csv(name: str) -> bool:
    """Tell from a file's name whether it is a table of text."""
    return name.lower().endswith(_EXTENSIONS)


def find_header(text: str, known_column: str) -> tuple[str, int]:
    """Give the delimiter, and the number of rows above the header, which is the first row with `known_column`."""
    candidates = []
    for delimiter in _DELIMITERS:
        rows = list(itertools.islice(_rows(text[: 2**20], delimiter, strict=False), _LINES_BEFORE_HEADER))
        widest = max((len(cells) for _, cells in rows), default=0)
        candidates.append((False, len(rows[0][1]) if rows else 0, delimiter, 0))
        for number, (_, cells) in enumerate(rows):
            # A title may be the column's name too, but it stands alone in its row.
            if known_column.casefold() in map(str.casefold, cells) and (widest == 1 or sum(map(bool, cells)) > 1):
                candidates.append((True, len(cells), delimiter, number))
                break
    _, _, delimiter, number = max(candidates, key=lambda candidate: candidate[:2])
    return delimiter, number


def read_csv(file: Location, known_column: str) -> pa.Table:
    """Read a file whose header names `known_column`. A column that is not all numbers stays text."""
    text = decode_text(file.read(), file)
    try:
        delimiter, above = find_header(text, known_column)
        rows = list(_rows(text, delimiter, strict=True))[above:]
    except csv.Error as error:
        raise UsageError(f"{file} is not valid CSV: {error}. Is a quote left open?") from None
    if len(rows) < 2:
        raise UsageError(f"{file} has no rows below a header. Export the table again.")
    if above:
        say(f"Passed over {count(above, 'row')} above the header of {file.name}.")
    header = rows[0][1]
    body = _without_notes(_filled_rows(rows[1:], header, file), file)
    columns: dict[str, pa.Array] = {}
    for number, (title, *cells) in enumerate(zip(header, *body, strict=True)):
        name = title or f"_c{number}"
        if not title and not any(cells):
            continue
        if name.casefold() in map(str.casefold, columns):
            raise UsageError(f"{file} has two columns called {name}. Rename one.")
        plain = csv_values.respelt(cells, delimiter, f"the column {name} of {file}")
        columns[name] = _typed(plain)
    return pa.table(columns)


def _typed(cells: list[str]) -> pa.Array:
    """Give a column its type. Digits with a leading zero are a code, and more than 18 would not fit."""
    given = [None if cell.casefold() in csv_values.MISSING else cell for cell in cells]
    values = set(filter(None, given))
    if values and all(map(_INTEGER.fullmatch, values)):
        return pa.array([cell and int(cell) for cell in given], pa.int64())
    if values and all(map(_FLOAT.fullmatch, values)):
        return pa.array([cell and float(cell) for cell in given], pa.float64())
    return pa.array([cell or None for cell in cells], pa.string())


def _rows(text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that holds anything, with the number of its last line."""
    lines = io.StringIO(unicodedata.normalize("NFC", text).replace("\0", "").replace("\ufeff", ""), newline=None)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _filled_rows(rows: list[tuple[int, list[str]]], header: list[str], file: Location) -> list[list[str]]:
    """Give each row the header's width. One that is cut short or has shifted cells is refused."""
    named = max(number for number, title in enumerate(header, 1) if title)
    for line, cells in rows:
        if len(cells) < named or any(cells[len(header) :]):
            raise UsageError(
                f"Line {line:,} of {file} has {count(len(cells), 'cell')}, and the header has {named}. "
                "Complete or delete the line, or put quotes around a cell that holds the delimiter."
            )
    return [(cells + [""] * len(header))[: len(header)] for _, cells in rows]


def _without_notes(rows: list[list[str]], file: Location) -> list[list[str]]:
    """Leave out a row of totals at the end, and one of units at the start."""
    first_cells = [next(cell for cell in row if cell).casefold().rstrip(":") for row in rows]
    if len(rows) > 1 and first_cells[-1] in _TOTALS and first_cells.count(first_cells[-1]) == 1:
        say(f"Passed over the row of totals at the end of {file.name}.")
        rows = rows[:-1]
    above_numbers = [top for top, *below in zip(*rows, strict=True) if csv_values.are_numbers(below)]
    units = [top for top in above_numbers if top.casefold() not in csv_values.MISSING]
    if units and not any(character.isdigit() for unit in units for character in unit[:2]):
        say(f"Passed over the row of units below the header of {file.name}.")
        return rows[1:]
    return rows
