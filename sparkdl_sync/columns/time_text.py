"""Reads dates and times as seconds since 1970. One without a zone counts as UTC, so no machine's zone matters."""

from __future__ import annotations

import contextlib
import re
import zoneinfo
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays, number_text
from sparkdl_sync.columns.arrays import Problems, UnreadableCellError
from sparkdl_sync.columns.spelling import MISSING, loose
from sparkdl_sync.record import Record

First = Literal["day", "month"]
SECONDS_IN_A_DAY = 86_400
# A spreadsheet may save a date as its days since 1899. Numbers for the years 1927 to 2119 are taken for such.
SERIALS = (10_000, 80_000)
_SERIAL_OF_1970 = 25_569
_PLAIN = r"^[12][0-9]{3}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{1,6})?)?)?$"
_MONTHS = "january february march april may june july august september october november december".split()
_MONTH_NUMBERS = {name[:length]: n for n, name in enumerate(_MONTHS, 1) for length in (3, 9)} | {"sept": 9}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_CLOCK = (
    r"(?:(?:T|,? )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?P<half>[ap]m\b)? ?(?P<zone>[-+:/\w]+)?)?"
)
_FORMS = [
    re.compile(_WEEKDAY + date + _CLOCK, re.IGNORECASE | re.ASCII)
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        rf"(?P<one>\d\d?)[-/](?P<other>\d\d?)[-/]{_YEAR}",
        # With a short year, a version such as 1.2.10 must not pass.
        rf"(?=\d\d\.\d\d\.|\d+\.\d+\.\d{{4}})(?P<day>\d\d?)\.(?P<month>\d\d?)\.{_YEAR}",
        rf"(?P<day>\d\d?)(?:st|nd|rd|th)?[- ](?P<month>[a-z]{{3,9}})\.?,?[- ]{_YEAR}",
        r"(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?P<year>\d{4})",
    )
]
_MAY_START_WITH_YEAR = re.compile(r"\d\d-\d\d-\d\d(?!\d)")
_OFFSET = re.compile(r"(?:Z|UTC|GMT)?(?:([-+])(\d\d?):?(\d\d)?)?", re.IGNORECASE)
_FIRST_SHORT_YEAR_OF_1900 = 69  # as POSIX has it
_LONGEST = 100


class TimeSpelling(Record):
    """How a column writes its dates."""

    first: First | None = None  # in a date such as 06/09/2024, if training had such
    missing: tuple[str, ...] = ()  # the column's own words for no value
    is_known: bool = True  # or else each table that is scored must show it

    def seconds(self, text: str) -> float | None:
        """Read one cell, or raise UnreadableCellError."""
        word = loose(text)
        if word in MISSING or word in self.missing:
            return None
        values = readings(text)
        if not values:
            return _of_serial(next(iter(number_text.readings(text).values()), 0))
        if _MAY_START_WITH_YEAR.match(word) and set(readings(f"20{text.strip()}").values()) - set(values.values()):
            raise UnreadableCellError("may have the year first or last (write it as in 2024-01-31)")
        if self.first and self.first not in values:
            raise UnreadableCellError(f"does not have the {self.first} first, as the dates in training had")
        if not self.first and len(set(values.values())) > 1:
            raise UnreadableCellError("may have the day or the month first (write it as in 2024-01-31)")
        return values[self.first or next(iter(values))]


def readings(text: str) -> dict[First, float]:
    """Give a text's seconds by each order in which it is a date. Most forms are the same in both."""
    spaced = " ".join(text.split()) if len(text) <= _LONGEST else ""
    match = next(filter(None, (form.fullmatch(spaced) for form in _FORMS)), None)
    if match is None:
        return {}
    parts = match.groupdict()
    values: dict[First, float] = {}
    with contextlib.suppress(ValueError, LookupError, OSError):
        values["day"] = _seconds({"day": parts.get("one"), "month": parts.get("other")} | parts)
    with contextlib.suppress(ValueError, LookupError, OSError):
        values["month"] = _seconds({"month": parts.get("one"), "day": parts.get("other")} | parts)
    return values


def plain_seconds(texts: pa.Array) -> pa.Array:
    """Read the texts that Arrow can read by itself, and give null for the rest."""
    plain = pc.if_else(pc.match_substring_regex(texts, _PLAIN), texts, None)
    try:
        return _of_times(plain.cast(pa.timestamp("us")))
    except pa.ArrowInvalid:  # One is a day such as 30 February.
        return pa.nulls(len(texts), pa.float64())


def read_seconds(cells: pa.Array, spelling: TimeSpelling) -> tuple[NDArray[np.float64], Problems]:
    """Read dates, times or their text. What is missing or unreadable becomes NaN."""
    problems: Problems = {}
    if arrays.is_time(cells.type):
        seconds = _of_times(cells)
    else:
        texts = cells.cast(pa.string())
        plain = plain_seconds(texts)
        others, problems = arrays.read_distinct(pc.if_else(plain.is_null(), texts, None), spelling.seconds, plain.type)
        seconds = pc.coalesce(plain, others)
    return np.asarray(seconds.to_numpy(zero_copy_only=False)), problems


def _of_times(times: pa.Array) -> pa.Array:
    microseconds = times.cast(pa.timestamp("us", getattr(times.type, "tz", None)), safe=False).cast(pa.int64())
    return pc.divide(microseconds.cast(pa.float64(), safe=False), 1e6)


def _of_serial(days: float) -> float:
    if not SERIALS[0] <= days <= SERIALS[1]:
        raise UnreadableCellError("is not a date")
    return float(round((days - _SERIAL_OF_1970) * SECONDS_IN_A_DAY))


def _seconds(parts: dict[str, str | None]) -> float:
    def number(name: str) -> int:
        return int(parts[name] or 0)

    year = number("year")
    if len(parts["year"] or "") == 2:
        year += 1900 if year >= _FIRST_SHORT_YEAR_OF_1900 else 2000
    month = _MONTH_NUMBERS.get(str(parts["month"]).lower()) or number("month")
    hour = number("hour")
    if half := parts["half"]:
        hour = hour % 12 + (12 if half.lower() == "pm" else 0)
    microsecond = int((parts["fraction"] or "").ljust(6, "0")[:6])
    clock = (hour, number("minute"), number("second"), microsecond)
    moment = datetime(year, month, number("day"), *clock, tzinfo=_zone(parts["zone"] or ""))
    if moment.utcoffset() != moment.replace(fold=1).utcoffset():
        raise ValueError("the clocks change in that hour")
    return (moment - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1) / 1e6


def _zone(name: str) -> tzinfo:
    match = _OFFSET.fullmatch(name)
    if match is None:
        return zoneinfo.ZoneInfo(name)
    offset = timedelta(hours=int(match[2] or 0), minutes=int(match[3] or 0))
    return timezone(-offset if match[1] == "-" else offset)
