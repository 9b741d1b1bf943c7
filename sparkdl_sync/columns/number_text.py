"""Reads numbers as people and spreadsheets write them: `1,234.5`, `8,5`, `(12)`, `$3.20` and `12.5%`."""

from __future__ import annotations

import contextlib
import math
import re
import unicodedata
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.arrays import Problems, UnreadableCellError
from sparkdl_sync.columns.spelling import MISSING, TRUTHS, loose
from sparkdl_sync.record import Record

Mark = Literal[".", ","]
OTHER_MARK: dict[Mark, Mark] = {".": ",", ",": "."}
# Arrow reads these by itself. A whole number of 18 digits always fits in 64 bits.
PLAIN = r"^-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?$"
PLAIN_WHOLE = r"^-?[0-9]{1,18}$"
# Past this, a double cannot tell a whole number from its neighbour.
EXACT_IN_FLOAT64 = 2**53
_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪])"
_DRESSED = re.compile(
    rf"(?P<before>[-+(]?) ?{_CURRENCY}? ?(?P<sign>-?)(?P<digits>[0-9.,](?:[0-9.,' ]*[0-9.,])?)"
    rf"(?:[eE](?P<exponent>[-+]?[0-9]{{1,3}}))? ?(?:{_CURRENCY}|(?P<percent>%))?(?P<after>[-)]?)"
)
# By the decimal mark. Thousands may be grouped by the other mark, a space or an apostrophe, and lakhs by commas.
_DIGITS: dict[Mark, re.Pattern[str]] = {
    ".": re.compile(r"([1-9][0-9]{0,2}(?:[, '][0-9]{3})+|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}|[0-9]*)(?:\.([0-9]*))?"),
    ",": re.compile(r"([1-9][0-9]{0,2}(?:[. '][0-9]{3})+|[0-9]+)(?:,([0-9]+))?"),
}
_SIGNS = {"": "", "+": "", "-": "-", "()": "-"}
_LONGEST = 400


class NumberSpelling(Record):
    """How a column writes its numbers. It settles the cells that could be read in two ways."""

    decimal_mark: Mark = "."
    has_groups: bool = False  # whether the other mark stands between thousands
    has_decimals: bool = True  # or else its numbers are whole and large, and 1.250 may be one of them
    has_percent: bool = False
    most_fraction: float | None = None  # A larger number among percentages has lost its sign, as 12.5 has for 12.5%.
    has_truths: bool = False  # whether true and false are 1 and 0
    missing: tuple[str, ...] = ()  # the column's own words for no value
    is_known: bool = True  # or else each table that is scored must show it
    is_doubted: bool = False  # because the table that is scored has the other mark

    def number(self, text: str) -> float | None:
        """Read one cell, or raise UnreadableCellError."""
        word = loose(text)
        if word in MISSING or word in self.missing:
            return None
        if self.has_truths and word in TRUTHS:
            return TRUTHS[word]
        values = readings(text)
        if not values:
            raise UnreadableCellError("is not a number")
        if "%" in word and not self.has_percent:
            raise UnreadableCellError("is a percentage, where training had none")
        is_usual = self.has_decimals if self.decimal_mark in word else self.has_groups
        if len(set(values.values())) > 1 and (self.is_doubted or not is_usual):
            raise UnreadableCellError(f"may be {values['.']:g} or {values[',']:g}")
        return values.get(self.decimal_mark, values.get(OTHER_MARK[self.decimal_mark]))


def readings(text: str) -> dict[Mark, float]:
    """Give a text's value by each decimal mark with which it is a number."""
    if len(text) > _LONGEST:
        return {}
    match = _DRESSED.fullmatch(unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip())
    sign = _SIGNS.get(match["before"] + match["sign"] + match["after"]) if match else None
    if match is None or sign is None:
        return {}
    exponent = int(match["exponent"] or 0) - (2 if match["percent"] else 0)
    values = {}
    for mark, pattern in _DIGITS.items():
        if (parts := pattern.fullmatch(match["digits"])) and any(parts.groups()):
            whole = re.sub(r"\D", "", parts[1])
            values[mark] = float(f"{sign}{whole}.{parts[2] or 0}e{exponent}")
    return values


def read_numbers(cells: pa.Array, spelling: NumberSpelling) -> tuple[NDArray[np.float64], Problems]:
    """Read numbers or their text. What is missing, not finite or unreadable becomes NaN."""
    problems: Problems = {}
    given = cells
    if arrays.is_text(cells.type):
        has_points = spelling.decimal_mark == "." and spelling.has_decimals and not spelling.is_doubted
        is_plain = pc.match_substring_regex(cells, PLAIN if has_points else PLAIN_WHOLE)
        others, problems = arrays.read_distinct(pc.if_else(is_plain, None, cells), spelling.number, pa.float64())
        cells = pc.coalesce(pc.if_else(is_plain, cells, None).cast(pa.float64()), others)
    elif pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.string())  # Arrow's direct cast does not give the nearest double.
    numbers = np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    if spelling.most_fraction is not None:
        is_bare = ~arrays.flags(pc.match_substring(given.cast(pa.string()), "%"))
        is_unlikely = is_bare & np.isfinite(numbers) & (np.abs(numbers) > spelling.most_fraction)
        problems |= arrays.problems_at(is_unlikely, "lacks the % that the values in training had")
    return np.where(np.isfinite(numbers), numbers + 0.0, np.nan), problems  # Adding 0.0 makes -0.0 plain.


def whole_numbers(cells: pa.Array, numbers: NDArray[np.float64]) -> pa.Array:
    """Give the cells as int64, with every digit, and null where they are not whole. `numbers` is their reading."""
    with np.errstate(invalid="ignore"):
        is_whole = (numbers == np.rint(numbers)) & (np.abs(numbers) <= 2.0**63)
        whole = np.where(is_whole, numbers, 0).astype(np.int64)
    for row in np.flatnonzero(is_whole & (np.abs(numbers) >= EXACT_IN_FLOAT64)).tolist():
        exact = _exactly(cells[row].as_py(), numbers[row])
        is_whole[row] = abs(exact) < 2**63
        whole[row] = exact if is_whole[row] else 0
    return pa.array(whole, mask=~is_whole)


def canonical(text: str) -> str | None:
    """Spell a number in one way, so that 5, 5.0 and +5 are equal. A text that is no number gives None."""
    number = next(iter(readings(text).values()), math.nan)
    if not math.isfinite(number):
        return None
    return str(_exactly(text, number)) if number.is_integer() else repr(number)


def _exactly(cell: str | float, rounded: float) -> int:
    with contextlib.suppress(ValueError):
        return int(re.sub(r"\.0*\s*$", "", cell) if isinstance(cell, str) else cell)
    return int(rounded)
