"""The evidence from which a column's meaning is decided. It is the same however the rows are cut into batches."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays, hashing, number_text, time_text
from sparkdl_sync.columns.number_text import Mark, NumberSpelling
from sparkdl_sync.columns.spelling import loose
from sparkdl_sync.columns.time_text import TimeSpelling
from sparkdl_sync.columns.traits import EXACT_IN_FLOAT32, OF_DIGITS, Trait, traits_of

# A column is of one kind if this part of its values are.
NEARLY_ALL = 0.9
MOST_WORDS = 100
_HASHES_KEPT = 1024
_LONGEST_WORD = 100
_MAY_BE_GROUPED = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}([eE].*)?$"


@dataclass(frozen=True)
class Sketch:
    """The values with the least hashes, which are a fair sample of the distinct ones."""

    hashes: hashing.Hashes = field(default_factory=lambda: np.zeros(0, np.uint64))
    copies: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    values: int = 0  # that it has seen

    @classmethod
    def of(cls, hashes: hashing.Hashes, copies: NDArray[np.int64], values: int) -> Sketch:
        distinct, which = np.unique(hashes, return_inverse=True)
        totals = np.bincount(which, copies, len(distinct)).astype(np.int64)
        return cls(distinct[:_HASHES_KEPT], totals[:_HASHES_KEPT], values)

    def __add__(self, other: Sketch) -> Sketch:
        hashes = np.concatenate([self.hashes, other.hashes])
        return Sketch.of(hashes, np.concatenate([self.copies, other.copies]), self.values + other.values)

    def summary(self) -> Variety:
        """Count the distinct values: exactly up to a thousand, and then within a few percent."""
        distinct = len(self.hashes)
        if distinct == _HASHES_KEPT:
            distinct = round((_HASHES_KEPT - 1) * 2**64 / int(self.hashes[-1]))
        return Variety(self.values, distinct, has_repeats=bool((self.copies > 1).any()))


@dataclass(frozen=True)
class Variety:
    """How many of a column's values differ."""

    values: int = 0
    distinct: int = 0
    has_repeats: bool = False

    @property
    def nearly_all_differ(self) -> bool:
        return self.distinct >= NEARLY_ALL * self.values


@dataclass(frozen=True)
class Profile:
    """Counts a column's cells by their traits. Of lists, it counts the elements."""

    type: pa.DataType
    rows: int = 0
    traits: Counter[Trait] = field(default_factory=Counter)
    least: float = math.inf
    most: float = -math.inf
    words: tuple[str, ...] = ()  # the first of its texts that are neither numbers nor dates
    lengths: tuple[tuple[int, int] | None, ...] = ()  # the least and the greatest, at each level of its lists
    variety: Variety = Variety()
    usual_mark: Mark = "."  # the decimal mark of the table's other columns
    is_mark_shown: bool = False  # whether some cell shows that, or only a CSV file's delimiter suggests it
    is_declared: bool = True  # whether someone chose its type. A CSV file has only text.

    def __getitem__(self, trait: Trait) -> int:
        return self.traits[trait]

    def __add__(self, other: Profile) -> Profile:
        return replace(
            self,
            rows=self.rows + other.rows,
            traits=self.traits + other.traits,
            least=min(self.least, other.least),
            most=max(self.most, other.most),
            words=tuple(sorted({*self.words, *other.words})[: MOST_WORDS + 1]),
            lengths=tuple(itertools.starmap(_span, itertools.zip_longest(self.lengths, other.lengths))),
        )

    def all_are(self, trait: Trait) -> bool:
        return self[trait] == self[Trait.GIVEN] > 0

    @property
    def are_numbers(self) -> bool:
        """Whether every value is a number, and none is written as a code is."""
        return self.all_are(Trait.NUMBER) and not self[Trait.PADDED]

    @property
    def decimal_mark(self) -> Mark:
        if self[Trait.POINT] != self[Trait.COMMA]:
            return "." if self[Trait.POINT] > self[Trait.COMMA] else ","
        return self.usual_mark if self[Trait.COMMA_GROUPS] or self[Trait.POINT_GROUPS] else "."

    @property
    def has_fractions(self) -> bool:
        return bool(self[Trait.FRACTION_BY_POINT if self.decimal_mark == "." else Trait.FRACTION_BY_COMMA])

    @property
    def is_fixed(self) -> bool:
        """Whether every list has the same shape, and any elements."""
        return all(span is not None and span[0] == span[1] > 0 for span in self.lengths)

    @property
    def longest(self) -> tuple[int, ...]:
        return tuple(span[1] if span else 0 for span in self.lengths)

    def number_spelling(self, *, words_are_missing: bool = False) -> NumberSpelling:
        groups = self[Trait.COMMA_GROUPS if self.decimal_mark == "." else Trait.POINT_GROUPS]
        thousandths = self[Trait.POINT_GROUPS if self.decimal_mark == "." else Trait.COMMA_GROUPS]
        largest = max(-self.least, self.most)
        return NumberSpelling(
            decimal_mark=self.decimal_mark,
            has_groups=bool(groups) and not (self[Trait.POINT] and self[Trait.COMMA]),
            has_decimals=self.has_fractions or bool(thousandths) or largest < 1000,
            has_percent=bool(self[Trait.PERCENT]),
            most_fraction=10 * largest if self[Trait.PERCENT] == self[Trait.NUMBER] > 0 and largest else None,
            has_truths=self.all_are(Trait.TRUTH),
            missing=self.words if words_are_missing and len(self.words) <= MOST_WORDS else (),
        )

    def time_spelling(self) -> TimeSpelling:
        missing = self.words if len(self.words) <= MOST_WORDS else ()
        if self[Trait.DAY_FIRST] == self[Trait.MONTH_FIRST]:
            return TimeSpelling(missing=missing)
        return TimeSpelling(
            first="day" if self[Trait.DAY_FIRST] > self[Trait.MONTH_FIRST] else "month", missing=missing
        )

    def checked_numbers(self, rule: NumberSpelling) -> NumberSpelling:
        """Give a model's rule for these cells. If they contradict it, it settles none that has two readings."""
        if not rule.is_known:
            return self.number_spelling().changed(has_truths=rule.has_truths)
        return rule.changed(is_doubted=self.is_mark_shown and self.decimal_mark != rule.decimal_mark)

    def checked_dates(self, rule: TimeSpelling) -> TimeSpelling:
        """Do the same for the order of day and month."""
        first = self.time_spelling().first
        if not rule.is_known:
            return TimeSpelling(first=first)
        return rule if first in (None, rule.first) else rule.changed(first=None)


def profile_of(cells: pa.Array) -> tuple[Profile, Sketch]:
    """Profile one batch of a column."""
    profile = Profile(cells.type, len(cells))
    lengths = []
    if arrays.is_vector(cells.type):
        _, _, indices, values = cells.flatten()
        profile.traits[Trait.SPARSE] = len(indices) - indices.null_count
        lengths.append(_length_span(cells))
        cells = values.flatten()
    while arrays.is_list(cells.type):
        lengths.append(_length_span(cells))
        cells = cells.flatten()
    cells = cells.drop_null()
    sketch = Sketch()
    if arrays.is_text(cells.type):
        profile, sketch = _with_texts(profile, cells)
    elif arrays.is_time(cells.type):
        profile.traits.update(dict.fromkeys([Trait.GIVEN, Trait.TIME], len(cells)))
    elif pa.types.is_boolean(cells.type):
        profile, sketch = _with_texts(profile, cells.cast(pa.string()))
    elif arrays.is_numeric(cells.type):
        profile, sketch = _with_numbers(profile, cells)
        profile.traits[Trait.DECIMALS] = 0 if pa.types.is_integer(cells.type) else profile[Trait.NUMBER]
    return replace(profile, lengths=tuple(lengths)), sketch


def _with_numbers(profile: Profile, cells: pa.Array) -> tuple[Profile, Sketch]:
    """Count numbers, or texts that Arrow reads as numbers."""
    numbers, _ = number_text.read_numbers(cells, NumberSpelling())
    whole = number_text.whole_numbers(cells, numbers)
    given = numbers[~np.isnan(numbers)]
    is_fraction = given != np.rint(given)
    is_large = np.abs(given) > EXACT_IN_FLOAT32
    counts = {
        Trait.GIVEN: len(given),
        Trait.NUMBER: len(given),
        Trait.FRACTION_BY_POINT: int(is_fraction.sum()),
        Trait.FRACTION_BY_COMMA: int(is_fraction.sum()),
        Trait.LARGE: int(is_large.sum()),
        Trait.LARGE_FRACTION: int((is_large & is_fraction).sum()),
        Trait.SERIAL: int(((given >= time_text.SERIALS[0]) & (given <= time_text.SERIALS[1])).sum()),
    }
    seen = Profile(cells.type, 0, Counter(counts), given.min(initial=math.inf), given.max(initial=-math.inf))
    hashes = hashing.hashes_of(whole.drop_null())
    if arrays.is_text(cells.type):  # Among floats, fractions already show what the column is.
        hashes = np.concatenate([hashes, hashing.hashes_of(pa.array(given[is_fraction]))])
    return profile + seen, Sketch.of(hashes, np.ones(len(hashes), np.int64), len(hashes))


def _with_texts(profile: Profile, texts: pa.Array) -> tuple[Profile, Sketch]:
    """Count texts. Plain numbers and dates are counted by Arrow, and each other text is looked at once."""

    def matching(pattern: str) -> int:
        return int(arrays.flags(pc.match_substring_regex(plain, pattern)).sum())

    is_plain = pc.match_substring_regex(texts, number_text.PLAIN)
    plain = texts.filter(is_plain)
    profile, sketch = _with_numbers(profile, plain)
    grouped = matching(_MAY_BE_GROUPED)
    profile.traits.update({trait: matching(pattern) for trait, pattern in OF_DIGITS.items()})
    profile.traits.update({Trait.POINT_GROUPS: grouped, Trait.POINT: matching(r"\.") - grouped})
    profile.traits[Trait.DECIMALS] += matching("[.eE]") - grouped
    profile.traits[Trait.FRACTION_BY_COMMA] -= grouped - matching(r"^-?[1-9][0-9]{0,2}\.000$")
    others = texts.filter(pc.invert(is_plain))
    is_time = time_text.plain_seconds(others).is_valid()
    profile.traits.update(dict.fromkeys([Trait.GIVEN, Trait.TIME], int(arrays.flags(is_time).sum())))
    seen, of_others = _of_other_texts(others.filter(pc.invert(is_time)))
    return profile + seen, sketch + of_others


def _of_other_texts(texts: pa.Array) -> tuple[Profile, Sketch]:
    counted = texts.value_counts()
    traits: Counter[Trait] = Counter()
    keys: Counter[str] = Counter()
    words = set()
    numbers = []
    for text, copies in zip(counted.field(0).to_pylist(), counted.field(1).to_pylist(), strict=True):
        own = set(traits_of(text))
        traits.update(dict.fromkeys(own, copies))
        if Trait.GIVEN in own:
            keys[loose(text)] += copies
        if Trait.NUMBER in own:
            numbers.append(next(iter(number_text.readings(text).values())))
        elif Trait.GIVEN in own and Trait.TIME not in own:
            words.add(loose(text)[:_LONGEST_WORD])
    span = (min(numbers, default=math.inf), max(numbers, default=-math.inf))
    hashes = hashing.hashes_of(pa.array(list(keys), pa.string()))
    sketch = Sketch.of(hashes, np.array(list(keys.values()), np.int64), keys.total())
    return Profile(texts.type, 0, traits, *span, words=tuple(words)), sketch


def _length_span(lists: pa.Array) -> tuple[int, int] | None:
    lengths = arrays.lengths_of(lists)[arrays.flags(lists.is_valid())]
    return (int(lengths.min()), int(lengths.max())) if len(lengths) else None


def _span(one: tuple[int, int] | None, other: tuple[int, int] | None) -> tuple[int, int] | None:
    return (min(one[0], other[0]), max(one[1], other[1])) if one and other else one or other
