"""Reads the rows of one piece of a CSV table, as one task does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from sparkdl_sync.console import count
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.csv_header import Header
from sparkdl_sync.sources.csv_text import Row, Span, is_blank, split_rows

BATCH_ROWS = 16_384
BATCH_BYTES = 8 * 2**20
_OFFSET_BYTES = 4


@dataclass(frozen=True)
class Piece:
    """Whole rows of one file. Calling it streams them as batches with the columns `names`."""

    span: Span
    encoding: str
    header: Header
    names: tuple[str, ...] = ()
    note_lines: tuple[int, ...] = ()  # where a row of units or of totals starts
    blanks_until: int = 0  # up to this line, an empty row is a row of nulls

    def __call__(self) -> Iterator[pa.RecordBatch]:
        """Stream the rows in batches of a bounded size."""
        rows = []
        size = 0
        for _, cells in self.rows():
            rows.append(cells)
            size += len("".join(cells)) + _OFFSET_BYTES * len(cells)
            if len(rows) == BATCH_ROWS or size >= BATCH_BYTES:
                yield self._batch(rows)
                rows = []
                size = 0
        if rows:
            yield self._batch(rows)

    def rows(self) -> Iterator[Row]:
        """Stream the rows of data, each as wide as the header."""
        width = len(self.header.titles)
        for line, cells in self.rows_below_header():
            if line in self.note_lines:
                continue
            text = "".join(cells)
            if "\n" in text or "\r" in text:
                self._refuse_merged_rows(line, cells)
            if text and not text.isspace():
                yield line, cells if len(cells) == width else self._fitted(line, cells)
            elif line <= self.blanks_until:
                yield line, (cells + [""] * width)[:width]

    def rows_below_header(self) -> Iterator[Row]:
        """Stream the rows as the file has them."""
        above = max(self.header.line - self.span.first_line, 0)
        first_line = self.span.first_line + above
        lines = islice(self.span.lines(self.encoding), above, None)
        spaced = self.header.is_spaced
        rows = split_rows(lines, self.header.delimiter, self.span.file, first_line=first_line, spaced=spaced)
        return islice(rows, 1, None) if first_line == self.header.line else rows

    def in_table_order(self, cells: list[str]) -> list[str]:
        """Give a row's cells in the order of `names`."""
        return ["" if place is None else cells[place] for place in self._places()]

    def _places(self) -> list[int | None]:
        places = {name.casefold(): place for place, name in enumerate(self.header.names)}
        return [places.get(name.casefold()) for name in self.names]

    def _batch(self, rows: list[list[str]]) -> pa.RecordBatch:
        columns = list(zip(*rows, strict=True))
        arrays = []
        for place in self._places():
            cells = pa.nulls(len(rows), pa.string()) if place is None else pa.array(columns[place], pa.string())
            arrays.append(pc.if_else(pc.equal(cells, ""), pa.scalar(None, pa.string()), cells))
        return pa.RecordBatch.from_arrays(arrays, list(self.names))

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        """Add or drop empty cells at a row's end. One that is cut short or has shifted cells is refused."""
        width = len(self.header.titles)
        titled = max(number for number, title in enumerate(self.header.titles, 1) if title)
        if len(cells) < titled or not is_blank(cells[width:]):
            raise UsageError(
                f"Line {line:,} of {self.span.file} has {count(len(cells), 'cell')}, and the header has {titled}. "
                "Complete or delete the line, or put quotes around a cell that holds the delimiter."
            )
        return (cells + [""] * width)[:width]

    def _refuse_merged_rows(self, line: int, cells: list[str]) -> None:
        """Refuse a quoted cell whose lines each look like a whole row: two stray quotes have joined them."""
        delimiter = self.header.delimiter
        delimiters = len(self.header.titles) - 1
        text = delimiter.join(cells)
        # Prose has a space after a comma, and rows have one only if their header does.
        is_prose = delimiter in ",;" and f"{delimiter} " in text and not self.header.is_spaced
        lines = [part for part in re.split("[\r\n]", text) if part]
        if delimiters and not is_prose and len(lines) > 1 and all(p.count(delimiter) == delimiters for p in lines):
            raise UsageError(
                f"A quote on line {line:,} of {self.span.file} joins {len(lines):,} lines that each look like a row. "
                "If the quote is part of the text, double it and put quotes around its cell. "
                "If they are one row, save the table as Parquet or JSON Lines."
            )
