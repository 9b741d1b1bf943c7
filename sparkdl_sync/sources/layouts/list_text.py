"""Reads a CSV or Caffe-style list of paths and labels, as people and spreadsheets save one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from sparkdl_sync.columns.spelling import is_no_label, trimmed
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources import other_columns
from sparkdl_sync.sources.csv_text import split_lines, split_rows
from sparkdl_sync.sources.image_columns import LABEL_COLUMNS, PATH_COLUMNS, plain_name, require_column
from sparkdl_sync.sources.index.file import IMAGE_EXTENSIONS
from sparkdl_sync.sources.layouts.labels import Hints, split_of_row

_SAMPLE_ROWS = 200
_CAFFE = re.compile(rf"\s*(.*?(?:{'|'.join(map(re.escape, IMAGE_EXTENSIONS))}))\"?\s+(.*)", re.IGNORECASE)


class ListedImage(NamedTuple):
    """One image of a list."""

    path: str
    label: str | None
    split: str | None
    others: str = ""


class ListFormat(NamedTuple):
    """How a list is laid out."""

    delimiter: str
    header: list[str]
    first: int  # the first row of data
    path_column: int
    filled: list[int]  # the other columns that hold anything


def format_of(text: str, hints: Hints) -> ListFormat | None:
    """Find how a list is laid out. The result is None unless it starts like images with something beside each."""
    candidates: dict[int, ListFormat] = {}
    for delimiter in ("\t", ";", ",", "|", " "):
        if delimiter == " " and candidates:
            break  # Spaces also fill out other delimiters, so they delimit only if nothing else does.
        rows = list(islice(_cells(text[: 2**17], delimiter), _SAMPLE_ROWS))
        if (form := _format(rows, delimiter, hints)) is not None:
            complete_rows = sum(len(row) > max(form.path_column, form.filled[0]) for row in rows)
            candidates.setdefault(complete_rows, form)
    return candidates[max(candidates)] if candidates else None


def first_paths(text: str, form: ListFormat, count: int) -> list[str]:
    """Give the paths in a list's first rows."""
    rows = islice(_cells(text, form.delimiter), form.first, form.first + count)
    return [path.replace("\\", "/") for row in rows if (path := _cell(row, form.path_column))]


def rows_of(text: str, form: ListFormat, hints: Hints, name: str) -> list[ListedImage]:
    """Read a whole list. `name` is what errors call it."""
    keys = list(map(plain_name, form.header))
    _, label = label_column(form, hints, name)
    split = next((column for column, key in enumerate(keys) if key == "split" and column != label), None)
    ids = possible_ids(form, hints, name).values()
    rows = []
    for cells in islice(_cells(text, form.delimiter, name), form.first, None):
        path = _cell(cells, form.path_column)
        is_comment = path.startswith("#") and not _is_image(path)
        if path and cells != form.header and not is_comment:
            if re.search("[\r\n]", path + _cell(cells, label)):
                raise UsageError(f"{name} has a line break inside the row of '{path[:80]}'. Is a quote left open?")
            own_split = split_of_row(_cell(cells, split) or None)
            others = other_columns.joined(_cell(cells, column) for column in ids)
            rows.append(ListedImage(path.replace("\\", "/"), _label(_cell(cells, label)), own_split, others))
    # A spreadsheet may save 7 as 7.0, and a person may pad it.
    if all(row.label is None or re.fullmatch(r"[-+]?[0-9]{1,18}([.,]0*)?", row.label) for row in rows):
        rows = [row._replace(label=row.label and str(int(re.split("[.,]", row.label)[0]))) for row in rows]
        rows = [row._replace(label=None) if row.label == "-1" else row for row in rows]
    return rows


def possible_ids(form: ListFormat, hints: Hints, name: str) -> dict[str, int]:
    """Give the title and the index of each column that may say whose image a row is."""
    titles = _titles(form)
    fields = [pa.field(title, pa.string()) for title in titles]
    used = [label_column(form, hints, name)[0], "split"]
    return {title: titles[title] for title in other_columns.possible_ids(fields, used)}


def _titles(form: ListFormat) -> dict[str, int]:
    return {form.header[i] if i < len(form.header) and form.header[i] else str(i + 1): i for i in form.filled}


def _cell(row: Sequence[str], column: int | None) -> str:
    return row[column] if column is not None and column < len(row) else ""


def _cells(text: str, delimiter: str, name: str = "The list") -> Iterator[list[str]]:
    lines = split_lines([text.replace("\0", "").replace("\ufeff", "").rstrip("\x1a")], name)
    if delimiter != " ":
        for _, cells in split_rows(lines, delimiter, name, strict=False):
            yield [cell.strip() for cell in cells]
        return
    for line in lines:
        # A path may hold spaces, and so may a label that is not a number.
        if match := _CAFFE.fullmatch(line.strip()):
            rest = match[2].split()
            yield [match[1].strip('"'), *(rest if all(word.isdecimal() for word in rest) else [match[2].strip('"')])]
        else:
            yield line.lstrip("# ").split() if set(line.lower().split()) & {*LABEL_COLUMNS} else line.split()


def _format(rows: Sequence[list[str]], delimiter: str, hints: Hints) -> ListFormat | None:
    wide = [(number, row) for number, row in enumerate(rows) if sum(map(bool, row)) > 1]
    places = [(number, i) for number, row in wide for i, cell in enumerate(row) if _is_image(cell)]
    if places:
        column = Counter(i for _, i in places).most_common(1)[0][0]
        first = next(number for number, i in places if i == column)
        above = [row for number, row in wide if number < first and len(row) > column]
        header = next(
            (row for row in reversed(above) if set(map(plain_name, row)) & {*LABEL_COLUMNS, *PATH_COLUMNS}), None
        )
        header = header or (above[-1] if above else [])
    else:
        # Kaggle's lists often leave the extension out, and then only the header says what a column is.
        known = [plain_name(hints.image_column)] if hints.image_column else PATH_COLUMNS
        titled = [
            (number, index)
            for key in known
            for number, row in wide[:10]
            for index, cell in enumerate(row)
            if plain_name(cell) == key
        ]
        if not titled or delimiter == " ":
            return None
        header_number, column = titled[0]
        header = rows[header_number]
        first = header_number + 1
    if hints.image_column and hints.image_column in header:
        column = header.index(hints.image_column)
    filled = sorted({i for number, row in wide if number >= first for i, cell in enumerate(row) if cell} - {column})
    return ListFormat(delimiter, header, first, column, filled) if filled else None


def label_column(form: ListFormat, hints: Hints, name: str) -> tuple[str, int]:
    """Give the title and the index of the column of labels."""
    titles = _titles(form)
    if hints.label_column:
        return hints.label_column, titles[require_column(hints.label_column, list(titles), name)]
    others = {title: i for title, i in titles.items() if plain_name(title) != "split"}
    for key in LABEL_COLUMNS:
        for title, i in others.items():
            if plain_name(title) == key:
                return title, i
    if empty := [title for title in form.header if plain_name(title) in LABEL_COLUMNS]:
        raise UsageError(f"The column {empty[0]} of {name} is empty. Fill it, or choose another with --label-column.")
    if len(others) != 1:
        raise UsageError(
            f"{name} has the columns {', '.join(titles)} beside the paths. Choose one with --label-column."
        )
    return next(iter(others.items()))


def _label(cell: str) -> str | None:
    return None if is_no_label(cell) else trimmed(cell.replace("\xa0", " "))


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_EXTENSIONS)
