"""What a single cell shows about its column."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator

from sparkdl_sync.columns import number_text, time_text
from sparkdl_sync.columns.spelling import MISSING, TRUTHS, loose

# Past this, float32 cannot tell a whole number from its neighbour.
EXACT_IN_FLOAT32 = 2**24


class Trait(enum.Enum):
    GIVEN = "neither null nor a word for that"
    NONE = "the word none, which is a name among names"
    TRUTH = "true or false"
    NUMBER = "a number, by either decimal mark"
    DECIMALS = "a number that has decimals, if only zeros"
    FRACTION_BY_POINT = "not whole, if the point is the decimal mark"
    FRACTION_BY_COMMA = "not whole, if the comma is"
    POINT = "a number only if the point is the decimal mark"
    COMMA = "a number only if the comma is"
    COMMA_GROUPS = "a number whose thousands commas may group"
    POINT_GROUPS = "a number whose thousands points may group"
    PERCENT = "a percentage"
    PADDED = "digits with a leading zero, or too many for a quantity"
    LAST_ZERO = "a number whose decimals end in zero"
    LARGE = "a number that float32 rounds by more than a half"
    LARGE_FRACTION = "such a number that is not whole"
    TIME = "a date or a time"
    SERIAL = "a number that may be a spreadsheet's date"
    DAY_FIRST = "a date only if the day comes first"
    MONTH_FIRST = "a date only if the month does"
    CODE = "letters and digits, with no space"
    MIXED_CASE = "one word with capitals within it, as in base64"
    LETTER = "a single letter"
    TWO_CAPITALS = "two capitals, as a country's code has"
    SPARSE = "a sparse vector"


# These are matched by Python and by Arrow alike.
OF_DIGITS = {Trait.PADDED: r"^(0[0-9]+|[0-9]{20,})$", Trait.LAST_ZERO: r"^-?[0-9]+\.[0-9]*0$"}
_OF_WORDS = {
    Trait.CODE: re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])[\w./+=-]{2,100}"),
    Trait.MIXED_CASE: re.compile(r"(?=.*[a-z])(?=.+[A-Z])[\w/+=-]{2,100}"),
    Trait.LETTER: re.compile(r"[^\W\d]"),
    Trait.TWO_CAPITALS: re.compile(r"[A-Z]{2}"),
}
_LONGEST_WORD = 100


def traits_of(text: str) -> Iterator[Trait]:
    """Give the traits of one text."""
    text = text.strip()
    word = loose(text[:_LONGEST_WORD])
    if word == "none":
        yield Trait.NONE
    if word in MISSING:
        return
    yield Trait.GIVEN
    if word in TRUTHS:
        yield Trait.TRUTH
    elif numbers := number_text.readings(text):
        yield from _of_number(text, numbers)
    elif times := time_text.readings(text):
        yield Trait.TIME
        if len(times) == 1:
            yield Trait.DAY_FIRST if "day" in times else Trait.MONTH_FIRST
    elif len(text) <= _LONGEST_WORD:
        yield from (trait for trait, pattern in _OF_WORDS.items() if pattern.fullmatch(text))


def _of_number(text: str, values: dict[number_text.Mark, float]) -> Iterator[Trait]:
    by_point = values.get(".", values.get(",", 0))
    by_comma = values.get(",", by_point)
    is_large = abs(by_point) > EXACT_IN_FLOAT32
    found = {
        Trait.NUMBER: True,
        Trait.DECIMALS: len(values) == 1 and next(iter(values)) in text,
        Trait.FRACTION_BY_POINT: not by_point.is_integer(),
        Trait.FRACTION_BY_COMMA: not by_comma.is_integer(),
        Trait.POINT: "," not in values,
        Trait.COMMA: "." not in values,
        Trait.COMMA_GROUPS: "." in values and "," in text,
        Trait.POINT_GROUPS: "," in values and "." in text,
        Trait.PERCENT: "%" in text,
        Trait.LARGE: is_large,
        Trait.LARGE_FRACTION: is_large and not by_point.is_integer(),
        Trait.SERIAL: time_text.SERIALS[0] <= by_point <= time_text.SERIALS[1],
    }
    yield from (trait for trait, holds in found.items() if holds)
    yield from (trait for trait, pattern in OF_DIGITS.items() if re.match(pattern, text))
