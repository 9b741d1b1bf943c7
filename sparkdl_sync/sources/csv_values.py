"""Respells a CSV column's numbers, dates and truth values in the one form that Spark reads."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Sequence
from datetime import datetime

from sparkdl_sync.errors import UsageError

# Among numbers or dates, these stand for no value. They are in lower case.
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "#div/0!", "#value!", "#ref!", "#num!")

_EXPONENT = r"(?:[eE][-+]?[0-9]+)?"
# By the decimal mark: a number whose thousands may be grouped by the other mark, a space or an apostrophe.
_NUMBERS = {
    ".": re.compile(rf"(?:[1-9][0-9]{{0,2}}(?:[, '][0-9]{{3}})+|[0-9]*)(?:\.[0-9]*)?(?<=[0-9.]){_EXPONENT}"),
    ",": re.compile(rf"(?:[1-9][0-9]{{0,2}}(?:[. '][0-9]{{3}})+|[0-9]+)(?:,[0-9]+)?{_EXPONENT}"),
}
_NEGATIVE = re.compile(r"[-\u2212](.+)|\((.+)\)|(.+)-")
_DAY_FIRST = ("%d/%m/%Y", "%d-%m-%Y")
_MONTH_FIRST = ("%m/%d/%Y", "%m-%d-%Y")
_DATES = (*_DAY_FIRST, *_MONTH_FIRST, "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y")
_TIMES = ("", " %H:%M", " %H:%M:%S")
# A column is of numbers if this part of its values are.
NEARLY_ALL = 0.9


def respelt(cells: Sequence[str], delimiter: str, where: str) -> list[str]:
    """Give a column's cells in the plain spelling. A column of any other text stays as it is."""
    values = {cell for cell in cells if cell.casefold() not in MISSING}
    if {value.casefold() for value in values} <= {"true", "false"}:
        plain = {value: value.casefold() for value in values}
    else:
        plain = _numbers(values, delimiter) or _dates(values, where)
    return [plain.get(cell, cell) for cell in cells]


def are_numbers(cells: Sequence[str]) -> bool:
    """Tell whether a column has values, and all of them are numbers."""
    values = [cell for cell in cells if cell.casefold() not in MISSING]
    return bool(values) and any(all(_number(value, mark) for value in values) for mark in _NUMBERS)


def _numbers(values: set[str], delimiter: str) -> dict[str, str]:
    """Where both decimal marks fit, as in 1,234, the delimiter decides: semicolons go with the decimal comma."""
    readings = []
    for mark in (",", ".") if delimiter == ";" else (".", ","):
        readings.append({value: plain for value in values if (plain := _number(value, mark))})
        if len(readings[-1]) == len(values):
            break
    best = max(readings, key=len)
    return best if len(best) >= NEARLY_ALL * len(values) else {}


def _number(value: str, mark: str) -> str | None:
    text = unicodedata.normalize("NFKC", value)
    negative = _NEGATIVE.fullmatch(text)
    digits = negative[negative.lastindex or 0] if negative else text
    if digits == "." or not _NUMBERS[mark].fullmatch(digits):
        return None
    ungrouped = re.sub(r"[ ',]" if mark == "." else r"[ '.]", "", digits).replace(",", ".")
    return f"-{ungrouped}" if negative else ungrouped


def _dates(values: set[str], where: str) -> dict[str, str]:
    readings = {}
    for date in _DATES:
        for time in _TIMES:
            with contextlib.suppress(ValueError):
                readings[date] = {value: str(datetime.strptime(value, date + time)) for value in values}
    first, *others = readings.values() or [{}]
    if differing := sorted(value for other in others for value in values if other[value] != first[value]):
        raise UsageError(
            f"In {where}, {differing[0]} may have the day or the month first. Save the dates as in 2024-01-31."
        )
    return first
