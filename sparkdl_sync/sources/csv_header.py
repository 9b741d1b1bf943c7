"""Finds a CSV file's delimiter and its header."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.csv_text import DELIMITERS, NO_DELIMITER, Row, Span, has_space_between, is_blank, split_rows
from sparkdl_sync.storage import Location

_SAMPLE_LINES = 200
_SAMPLE_ROWS = 50
_EXCEL_DELIMITER = re.compile(r'"?sep=([,;\t|])"?[,;\t|]*\s*', re.IGNORECASE)


class Header(NamedTuple):
    """How one file is laid out."""

    delimiter: str
    titles: list[str]  # empty for a column without one
    line: int
    rows_above: int
    is_spaced: bool  # whether a space follows its delimiters

    @property
    def names(self) -> list[str]:
        """The name of each column. An untitled one is `_cN`, with a longer name if a title has taken that."""
        taken = {title.casefold() for title in self.titles}
        names = []
        for number, title in enumerate(self.titles):
            name = title or f"_c{number}"
            while not title and name in taken:
                name += "_"
            names.append(name)
        return names


def read_header(known_columns: Sequence[str], source: tuple[Location, str]) -> Header | None:
    """Find the header of a file in a given encoding. An empty file has none."""
    file, encoding = source
    lines: list[str] = []
    filled = 0
    for text in Span(file).lines(encoding):
        lines.append(text)
        filled += not text.isspace()
        if filled == _SAMPLE_LINES:
            break
    declared = _EXCEL_DELIMITER.fullmatch(lines[0])
    if declared:
        lines[0] = "\n"
    samples = {}
    for delimiter in [declared[1]] if declared else [*DELIMITERS, NO_DELIMITER]:
        rows = (row for row in split_rows(lines, delimiter, file, strict=False) if not is_blank(row[1]))
        samples[delimiter] = list(islice(rows, _SAMPLE_ROWS))
    if not all(samples.values()):
        return None
    delimiter, number = _choose_header(samples, {_title(name).casefold() for name in known_columns} - {""})
    line, cells = samples[delimiter][number]
    # The sample was read leniently, and a quote that is left open in the header would have swallowed it.
    next(split_rows(islice(Span(file).lines(encoding), line - 1, None), delimiter, file, first_line=line))
    titles = list(map(_title, cells))
    _refuse_duplicates(titles, file)
    return Header(delimiter, titles, line, number, is_spaced=has_space_between(cells, lines[line - 1], delimiter))


def _choose_header(samples: dict[str, list[Row]], known: set[str]) -> tuple[str, int]:
    """Give the delimiter and the header's place: the first row with a known name, or else the first of all.

    Among delimiters, the one that gives it the most cells wins.
    """
    candidates = []
    for delimiter, rows in samples.items():
        candidates.append((False, len(rows[0][1]), delimiter, 0))
        for number, (_, cells) in enumerate(rows):
            # A title above the table may be a column's name too, but it stands alone at the start of its row.
            may_be_header = delimiter == NO_DELIMITER or not is_blank(cells[1:])
            if may_be_header and any(_title(cell).casefold() in known for cell in cells):
                candidates.append((True, len(cells), delimiter, number))
                break
    _, _, delimiter, number = max(candidates, key=lambda candidate: candidate[:2])
    return delimiter, number


def _title(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.replace("\ufeff", "")).strip()


def _refuse_duplicates(titles: list[str], file: Location) -> None:
    seen = set()
    for title in filter(None, titles):
        if title.casefold() in seen:
            raise UsageError(f"{file} has two columns called {title}. Rename one.")
        seen.add(title.casefold())
