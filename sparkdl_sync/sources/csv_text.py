"""Turns a CSV file's bytes into lines, and lines into rows of cells."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice, tee
from typing import NamedTuple

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location

DELIMITERS = (",", ";", "\t", "|")
# For a table of one column. Python's reader needs a delimiter, and this code point is reserved never to be in a text.
NO_DELIMITER = "\uffff"
_BLOCK_BYTES = 2**17
_MAX_LINE_CHARACTERS = 32 * 2**20

# The number of a row's first line, from 1, and its cells.
Row = tuple[int, list[str]]


class Span(NamedTuple):
    """A range of a file's bytes. Without `stop` it is the whole file, which may be compressed."""

    file: Location
    start: int = 0
    stop: int | None = None
    first_line: int = 1

    def blocks(self) -> Iterator[bytes]:
        """Stream the bytes."""
        with self.file.open() as stream:
            if self.stop is not None:
                stream.seek(self.start)
                left = self.stop - self.start
                while left and (block := stream.read(min(left, _BLOCK_BYTES))):
                    left -= len(block)
                    yield block
                return
            content = gzip.GzipFile(fileobj=stream, mode="rb") if is_gzip(self.file) else stream
            try:
                while block := content.read(_BLOCK_BYTES):
                    yield block
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise UsageError(f"{self.file} is not a whole gzip file: {error}. Copy or compress it again.") from None

    def lines(self, encoding: str) -> Iterator[str]:
        """Stream the lines, with their ends. NULs are left out: they are padding, or half of UTF-16 without a mark."""
        texts = (text.replace("\0", "") for text in codecs.iterdecode(self.blocks(), encoding))
        lines = split_lines(texts, self.file)
        if self.start == 0:
            yield next(lines, "").removeprefix("\ufeff")
        yield from lines


def is_gzip(file: Location) -> bool:
    """Tell from a file's name whether it is compressed."""
    return file.name.lower().endswith(".gz")


def split_lines(texts: Iterable[str], name: object) -> Iterator[str]:
    """Cut consecutive blocks of text after each LF, CR or CRLF."""
    last = ""
    for text in filter(None, texts):
        # The last line waits for the next block, which may continue it, if only with the LF of a CRLF.
        *lines, last = io.StringIO(last + text, newline="")
        if len(last) > _MAX_LINE_CHARACTERS:
            raise UsageError(f"{name} has a line of more than 32 MB. Is it a CSV file?")
        yield from lines
    if last:
        yield last


def split_rows(
    lines: Iterable[str], delimiter: str, name: object, *, first_line: int = 1, strict: bool = True, spaced: bool = True
) -> Iterator[Row]:
    """Yield every row. An empty line has no cells. Only `strict` refuses faulty quotes.

    Spaces before an opening quote are no part of a cell. Nor are those before any cell, if the text is `spaced`.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2 * _MAX_LINE_CHARACTERS))
    to_parse, as_written = tee(lines)
    reader = csv.reader(to_parse, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            next_line = first_line + reader.line_num
            text = "".join(islice(as_written, next_line - line))
            yield line, cells if spaced else _with_leading_spaces(cells, text, delimiter)
            line = next_line
    except csv.Error:
        raise UsageError(
            f"Line {line:,} of {name} is not valid CSV: a cell starts with a quote and does not end with one. "
            "Is a quote left open? Put quotes around the whole cell, and double those within it."
        ) from None


def has_space_between(cells: list[str], text: str, delimiter: str) -> bool:
    """Tell whether a space follows a delimiter in a row's text, other than within a quoted cell."""
    pair = f"{delimiter} "
    return pair in text and text.count(pair) > "\n".join(cells).count(pair)


def _with_leading_spaces(cells: list[str], text: str, delimiter: str) -> list[str]:
    """Give a row's unquoted cells their leading spaces back. Python's reader skips those of all cells, or of none."""
    if not text.startswith(" ") and not has_space_between(cells, text, delimiter):
        return cells
    whole = []
    start = 0
    for cell in cells:
        first = start
        while text.startswith(" ", first):
            first += 1
        is_quoted = text.startswith('"', first)
        whole.append(cell if is_quoted else text[start:first] + cell)
        quotes = 2 + cell.count('"') if is_quoted else 0
        start = first + len(cell) + quotes + len(delimiter)
    return whole


def is_blank(cells: Iterable[str]) -> bool:
    """Tell whether cells hold nothing but spaces."""
    return not "".join(cells).strip()
