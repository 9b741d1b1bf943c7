"""Finds the rows of a CSV table that are not data: units below the header, and totals at the end."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from sparkdl_sync.columns.spelling import MISSING
from sparkdl_sync.console import say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.csv_pieces import Piece
from sparkdl_sync.sources.csv_spans import Map
from sparkdl_sync.sources.csv_text import Row, is_blank

_SAMPLE_ROWS = 200
_TOTALS = ("total", "totals", "grand total", "sum")
_NO_VALUE = MISSING | {"unknown", "missing"}
_NUMBER = re.compile(r"([-\u2212(]?)[$€£]?([0-9.,][0-9.,'\s]*(?:[eE][-+]?[0-9]+)?)[$€£%]?\)?")

# The pieces of one file.
Part = list[Piece]


class _Numbers(NamedTuple):
    """A summary of some of a column's numbers."""

    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf


def without_units(parts: list[Part]) -> list[Part]:
    """Pass over a first row of units, in each file that starts with it."""
    rows = (piece.in_table_order(cells) for part in parts for piece in part for _, cells in piece.rows())
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample or not _are_units(sample[0], [row for row in sample if row != sample[0]]):
        return parts
    kept = []
    for part in parts:
        first = next((row for piece in part for row in piece.rows()), None)
        if first and part[0].in_table_order(first[1]) == sample[0]:
            part = _passed_over(part, first[0], "units")
        kept.append(part)
    return kept


def without_totals(parts: list[Part], map_: Map) -> list[Part]:
    """Pass over a last row of totals. If the table has one, each file may end with its own."""
    [last] = map_(_last_row, [[piece for part in parts for piece in part]])
    if last is None or not _is_called_total(last[1]):
        return parts
    ends = [row if row and _is_called_total(row[1]) else None for row in map_(_last_row, parts)]
    above = [_with_note(part, end[0]) if end else part for part, end in zip(parts, ends, strict=True)]
    summaries = iter(map_(_summarise, [piece for part in above for piece in part]))
    by_part = [_combined(islice(summaries, len(part))) for part in above]
    whole = _combined(by_part)
    kept = []
    for part, end, columns in zip(parts, ends, by_part, strict=True):
        if end and (_has_sum(part[0], end[1], columns) or _has_sum(part[0], end[1], whole)):
            part = _passed_over(part, end[0], "totals")
        kept.append(part)
    return kept


def _with_note(part: Part, line: int) -> Part:
    return [replace(piece, note_lines=(*piece.note_lines, line)) for piece in part]


def _passed_over(part: Part, line: int, what: str) -> Part:
    say(f"Passed over the row of {what} on line {line:,} of {part[0].span.file.name}.")
    return _with_note(part, line)


def _are_units(first: list[str], below: list[list[str]]) -> bool:
    """Tell whether a row has only words above the columns of numbers: several, or one and nothing else."""
    tops = [top.strip() for top, *cells in zip(first, *below, strict=True) if _are_numbers(cells)]
    words = [top for top in tops if top.casefold() not in _NO_VALUE]
    if any(word[0].isdigit() or _number(word, ".") is not None for word in words):
        return False
    filled = sum(not is_blank([cell]) for cell in first)
    return len(words) > 1 or len(words) == filled == 1


def _are_numbers(cells: Sequence[str]) -> bool:
    values = [cell.strip() for cell in cells if cell.strip().casefold() not in _NO_VALUE]
    return bool(values) and all(map(_NUMBER.fullmatch, values))


def _number(cell: str, delimiter: str) -> float | None:
    match = _NUMBER.fullmatch(cell.strip())
    if match is None:
        return None
    digits = re.sub(r"['\s]", "", match[2])
    has_decimal_comma = delimiter == ";" and digits.rfind(",") > digits.rfind(".")
    plain = digits.replace(".", "").replace(",", ".") if has_decimal_comma else digits.replace(",", "")
    try:
        return -float(plain) if match[1] else float(plain)
    except ValueError:
        return None


def _last_row(pieces: list[Piece]) -> Row | None:
    with suppress(UsageError):  # Reading the pieces in order names the first faulty line.
        for piece in reversed(pieces):
            if last := deque(piece.rows(), maxlen=1):
                return last[0]
    return None


def _is_called_total(cells: list[str]) -> bool:
    return next(filter(None, map(str.strip, cells))).casefold().rstrip(":") in _TOTALS


def _summarise(piece: Piece) -> list[_Numbers]:
    columns = [_Numbers()] * len(piece.names)
    for batch in piece():
        summaries = []
        for column in batch.columns:
            read = (_number(cell, piece.header.delimiter) for cell in column.drop_null().to_pylist())
            numbers = [number for number in read if number is not None]
            summaries.append(_Numbers(sum(numbers), min(numbers), max(numbers)) if numbers else _Numbers())
        columns = _combined([columns, summaries])
    return columns


def _combined(summaries: Iterable[list[_Numbers]]) -> list[_Numbers]:
    return [
        _Numbers(sum(n.total for n in column), min(n.least for n in column), max(n.most for n in column))
        for column in zip(*summaries, strict=True)
    ]


def _has_sum(piece: Piece, cells: list[str], columns: list[_Numbers]) -> bool:
    """Tell whether some cell is about its column's sum, and beyond what any other row has there."""
    for cell, column in zip(piece.in_table_order(cells), columns, strict=True):
        number = _number(cell, piece.header.delimiter)
        is_sum = number is not None and math.isclose(number, column.total, rel_tol=0.01)
        if number and is_sum and not column.least <= number <= column.most:
            return True
    return False
