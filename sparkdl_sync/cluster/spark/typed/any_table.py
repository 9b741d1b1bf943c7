"""Decides how `tabular` reads each column of a table that nobody has prepared, and says so."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pyspark.sql import DataFrame, types
from pyspark.sql import functions as f

from sparkdl_sync.cluster.spark.tables import column, quoted, too_few
from sparkdl_sync.cluster.spark.typed import columns, describing
from sparkdl_sync.console import count, one_line, say, some
from sparkdl_sync.dataset.typed import Feature
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.csv_values import NEARLY_ALL

# A value that training sees once teaches nothing. Such values share index 0, and so train it for the unseen.
_MIN_COUNT = 2
_LONGEST_ARRAY = 2048
# In a wider table, floating-point columns are numbers. Looking for an empty one or a key would take most of the time.
_MOST_FRACTIONS_PROFILED = 100
_NAMES_SHOWN = 30
_EXAMPLE_CHARACTERS = 30
# `user_id`, `userId` and `ID`, but not `paid`; and what Spark and pandas call a column with no title.
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|uuid|guid)$|^(index|_c0|unnamed: 0)$)|[a-z](Id|ID|Key)$")


class Profile(NamedTuple):
    """Counts of a column's values. From `given` on, they leave out the texts that stand for no value."""

    rows: int
    present: int
    distinct: int  # an estimate, within a few percent
    given: int
    numbers: int
    whole: int
    padded: int  # with leading zeros, as codes have
    times: int
    least: float | None
    most: float | None
    other_text: str | None  # the first that is no number


class Choice(NamedTuple):
    """How a column is read, or why it is not."""

    kind: str | None
    remark: str = ""


def describe_table(
    frames: Sequence[DataFrame], names: Sequence[str], categories: Collection[str], *, are_chosen: bool
) -> list[Feature]:
    """Describe the columns that can be learnt from. `are_chosen` says that the user named them, so none is a key."""
    frame = frames[0]
    # The columns' order in the table is then no part of the result.
    names = sorted((columns.find(frame, name) for name in names), key=str.casefold)
    forced = {columns.find(frame, name) for name in categories}
    scalars = [name for name in names if _is_scalar(columns.type_of(frame, name))]
    fractions = {name for name in scalars if _is_plain_fraction(name, columns.type_of(frame, name))}
    unprofiled = fractions if len(fractions) > _MOST_FRACTIONS_PROFILED else set()
    profiles = _profiles(frame, [name for name in scalars if name not in unprofiled])
    keys = set() if are_chosen else _keys(frame, profiles) - forced
    extents = describing.extents(frames, [name for name in names if name not in profiles])

    features: list[Feature] = []
    choices = {}
    for name in names:
        kind = columns.type_of(frame, name)
        if name in forced:
            choice = Choice("categories")
        elif name in unprofiled:
            choice = Choice("numbers")
        elif name in keys:
            choice = Choice(None, "a row's key")
        elif name in profiles:
            choice = choose(name, kind, profiles[name], is_chosen=are_chosen)
        else:
            choice = _choose_nested(kind, extents.get(name))
        if choice.kind:
            features.append(_feature(name, kind, choice.kind, len(features), extents.get(name)))
        choices[name] = choice
    _announce(choices)
    if not features:
        raise UsageError("The table has no column to learn from. Name the ones to use with data.features.")
    return features


def choose(name: str, kind: types.DataType, profile: Profile, *, is_chosen: bool) -> Choice:
    """Decide how to read a column of single values."""
    if not profile.given:
        return Choice(None, "empty")
    if isinstance(kind, types.BooleanType):
        return Choice("categories")
    if isinstance(kind, columns.TIMES):
        return Choice("dates")
    if profile.times >= NEARLY_ALL * profile.given:
        return Choice("dates", _counted_as_missing(profile.given - profile.times))
    is_id = bool(_ID_NAME.search(name)) and profile.whole == profile.given
    if profile.numbers >= NEARLY_ALL * profile.given and not profile.padded and not is_id:
        others = profile.given - profile.numbers
        # Beside a few numbers, a word is one more category, as "more" is beside 2 and 4.
        if not (others and columns.is_text(kind) and profile.distinct <= describing.MOST_NUMBERED_CLASSES):
            return Choice("numbers", _counted_as_missing(others, profile.other_text))
    if profile.distinct >= NEARLY_ALL * profile.present > describing.MOST_NUMBERED_CLASSES and not is_chosen:
        return Choice(None, "nearly every value is different")
    return Choice("categories")


def _counted_as_missing(others: int, example: str | None = None) -> str:
    such_as = f", such as '{example}'," if example else ""
    return f"{count(others, 'other value')}{such_as} taken as missing" if others else ""


def _choose_nested(kind: types.DataType, extent: describing.Extent | None) -> Choice:
    depth, element = columns.nesting(kind)
    if depth == 1 and columns.is_text(element):
        return Choice("categories")
    if extent is None or not isinstance(element, columns.NUMBERS):
        return Choice(None, f"of the type {kind.simpleString()[:40]}")
    if not extent.is_fixed:
        return Choice(None, "arrays that differ in length")
    if depth > 1 or extent.most[0] > _LONGEST_ARRAY:
        return Choice(None, f"nested, or longer than {_LONGEST_ARRAY:,}")
    return Choice("numbers")


def _feature(name: str, kind: types.DataType, read_as: str, number: int, extent: describing.Extent | None) -> Feature:
    stored = describing.stored_name(name, number)
    if read_as == "categories":
        return describing.category(kind, number, _MIN_COUNT, name=name, column=name, stored=stored)
    return Feature(
        name=name,
        column=name,
        stored=stored,
        kind="time" if read_as == "dates" else "numbers",
        type="float64",
        shape=tuple(extent.most if extent else ()),
    )


def _is_plain_fraction(name: str, kind: types.DataType) -> bool:
    return isinstance(kind, types.FractionalType) and not _ID_NAME.search(name)


def _is_scalar(kind: types.DataType) -> bool:
    return isinstance(kind, (*columns.NUMBERS, *columns.TIMES)) or columns.is_text(kind)


def _profiles(frame: DataFrame, names: Sequence[str]) -> dict[str, Profile]:
    """Profile some columns as rows of one. Aggregates for each of some hundred columns would fill Spark's heap."""
    if not names:
        return {}
    cells = frame.selectExpr(f"posexplode(array({', '.join(_cell(frame, name) for name in names)}))").select(
        "pos", "col.*"
    )
    text = f.col("text")
    number = f.coalesce(columns.number(cells, "number"), columns.number(cells, "text"))
    is_given = number.isNotNull() | ~columns.is_missing(text)
    measured = cells.groupBy("pos").agg(
        f.count("*"),
        f.count(f.coalesce(text, f.when(number.isNotNull(), ""))),
        f.approx_count_distinct(f.when(text.isNotNull() | number.isNotNull(), f.xxhash64(text, number)), rsd=0.02),
        f.count(f.when(is_given, 1)),
        f.count(number),
        f.count(f.when(number == f.rint(number), 1)),
        f.count(f.when(text.rlike(r"^0\d+$"), 1)),
        f.count(columns.seconds(cells, "text")),
        f.min(number),
        f.max(number),
        f.min(f.when(is_given & number.isNull(), f.substring(text, 1, _EXAMPLE_CHARACTERS))),
    )
    profiles = {names[position]: Profile(*counts) for position, *counts in measured.collect()}
    if not profiles:
        raise too_few(0)
    return profiles


def _cell(frame: DataFrame, name: str) -> str:
    """Give the SQL of a struct that has a column's value either as `text` or as a `number`."""
    kind = columns.type_of(frame, name)
    # A double would merge large ids.
    is_number = isinstance(kind, columns.NUMBERS) and not isinstance(kind, types.LongType)
    text, number = ("null", quoted(name)) if is_number else (quoted(name), "null")
    return f"named_struct('text', cast({text} as string), 'number', cast({number} as double))"


def _keys(frame: DataFrame, profiles: dict[str, Profile]) -> set[str]:
    """Find the columns that only tell the rows apart."""
    likely = [name for name, profile in profiles.items() if may_be_key(name, profile)]
    if not likely:
        return set()
    distinct = frame.agg(*(f.count_distinct(column(name)) for name in likely)).collect()[0]
    return {name for name, values in zip(likely, distinct, strict=True) if values == profiles[name].rows}


def may_be_key(name: str, profile: Profile) -> bool:
    """Tell whether a column is a key if no value repeats. Quantities and times often differ in every row too."""
    rows = profile.rows
    if profile.present < rows or profile.distinct < NEARLY_ALL * rows:
        return False
    if profile.least is None or profile.most is None or profile.whole < rows:
        return bool(_ID_NAME.search(name))
    counts_the_rows = profile.most - profile.least < 2 * rows
    return counts_the_rows or bool(_ID_NAME.search(name))


def _announce(choices: dict[str, Choice]) -> None:
    by_kind = defaultdict(list)
    for name, choice in choices.items():
        by_kind[choice.kind].append(one_line(f"{name} ({choice.remark})" if choice.remark else name))
    for kind in ("numbers", "categories", "dates"):
        if by_kind[kind]:
            say(f"Read as {kind}: {some(by_kind[kind], _NAMES_SHOWN)}.")
    if by_kind[None]:
        say(f"Passed over: {some(by_kind[None], _NAMES_SHOWN)}.")
