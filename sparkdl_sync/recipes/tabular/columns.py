"""Decides how `tabular` reads each column of a table that nobody has prepared, and says so."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.category import Category
from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.declared import column_of
from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.packed import MOST_SEPARATE, PackedColumn
from sparkdl_sync.columns.profile import MOST_WORDS, NEARLY_ALL, Profile
from sparkdl_sync.columns.schema import Schema, names_of
from sparkdl_sync.columns.spelling import shown
from sparkdl_sync.columns.time import NUMBERS_OF_A_TIME, TimeColumn
from sparkdl_sync.columns.traits import Trait
from sparkdl_sync.console import count, one_line, say, some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.labels import FEW_VALUES, ID_NAME, are_codes
from sparkdl_sync.recipes.selection import Selection

# A value that training sees once teaches nothing. Such values share index 0, and so train it for the unseen.
_MIN_COUNT = 2
_LONGEST_ARRAY = 2048
_NAMES_SHOWN = 30
# A series with one row for each of these counts its rows too, and is no key.
_TIME_NAME = re.compile(
    r"(?i)(^|[\W_])(t|(time|date|second|minute|hour|day|week|month|quarter|year|period|step|age)s?)($|[\W_])"
)


class Choice(NamedTuple):
    """How a column is read, or why it is not."""

    kind: Literal["numbers", "categories", "dates"] | None
    remark: str = ""


def table_features(selection: Selection, categories: Sequence[str]) -> tuple[list[Column], dict[str, Profile]]:
    """Describe the columns that were named, or else all that can be learnt from."""
    table = selection.table
    named = list(selection.sources.values())
    if not all(isinstance(source, str | Category) for source in named):
        raise UsageError("tabular takes numbers, categories and dates. For sds.Text or sds.Image, give your own model.")
    forced = {table.field(name).name for name in (*categories, *(s.column for s in named if isinstance(s, Category)))}
    # The columns' order in the table is then no part of the result.
    fields = sorted(
        map(table.field, map(column_of, named or selection.others)), key=lambda field: field.name.casefold()
    )
    profiles = selection.survey([field.name for field in fields if arrays.is_scalar(arrays.nesting(field.type)[1])])
    choices = {}
    features: list[Column] = []
    for field in fields:
        if field.name not in profiles:
            choice = Choice(None, f"of the type {str(field.type)[:40]}")
        elif field.name in forced:
            choice = Choice("categories")
        else:
            choice = choose(field.name, profiles[field.name], is_named=bool(named))
        if choice.kind:
            features.append(_feature(field.name, profiles[field.name], choice, len(features)))
        choices[field.name] = choice
    _announce(choices)
    if not features:
        raise UsageError("The table has no column to learn from. Name the ones to use with data.features.")
    return _packed(features), profiles


def ranks_by_source(schema: Schema) -> list[tuple[str, int]]:
    """List the table's columns that are no categories, with how many of the model's ranks each gives."""
    listed: list[tuple[str, int]] = []
    for feature in schema.features:
        if isinstance(feature, PackedColumn):
            listed += [(member, 1) for member in feature.members]
        elif feature.kind != "category":
            listed.append((feature.source, NUMBERS_OF_A_TIME if feature.kind == "time" else feature.width))
    return listed


def rank_count(schema: Schema) -> int:
    return sum(ranks for _, ranks in ranks_by_source(schema))


def choose(name: str, profile: Profile, *, is_named: bool) -> Choice:
    """Decide how to read a column. One that the user has named is never passed over as a key."""
    given = profile[Trait.GIVEN]
    if not given:
        return Choice(None, "empty")
    if profile.lengths:
        return _choose_for_lists(profile)
    if not is_named and _is_key(name, profile):
        return Choice(None, "a row's key")
    dates = profile[Trait.TIME] + profile[Trait.SERIAL]
    if profile[Trait.TIME] and dates >= NEARLY_ALL * given:
        return Choice("dates", _counted_as_missing(name, given - dates, profile))
    is_id = bool(ID_NAME.search(name)) and profile.all_are(Trait.NUMBER) and not profile.has_fractions
    others = given - profile[Trait.NUMBER]
    # Beside a few numbers, a word is one more category, as "more" is beside 2 and 4.
    are_steps = others and profile.variety.distinct <= FEW_VALUES
    if profile[Trait.NUMBER] >= NEARLY_ALL * given and not (is_id or are_codes(profile) or are_steps):
        return Choice("numbers", _counted_as_missing(name, others, profile))
    if profile.variety.nearly_all_differ and profile.variety.distinct > FEW_VALUES and not is_named:
        return Choice(None, "nearly every value is different")
    return Choice("categories")


def _is_key(name: str, profile: Profile) -> bool:
    """Tell whether a column only tells the rows apart. Quantities and times often differ in every row too."""
    variety = profile.variety
    if profile[Trait.GIVEN] < profile.rows or variety.has_repeats or not variety.nearly_all_differ:
        return False
    if profile.has_fractions or profile[Trait.TIME] or not variety.values:
        return False
    counts_the_rows = profile.all_are(Trait.NUMBER) and profile.most - profile.least < 2 * profile.rows
    return bool(ID_NAME.search(name)) or (counts_the_rows and not _TIME_NAME.search(name))


def _counted_as_missing(name: str, others: int, profile: Profile) -> str:
    if len(profile.words) > MOST_WORDS:
        raise UsageError(
            f"The column {name} has over {MOST_WORDS} different values that are neither numbers nor dates, such as "
            f"{shown(profile.words[0])}. Mend them, or name the column in data.categories."
        )
    if not profile.words:
        return ""
    return f"{count(others, 'other value')}, such as {shown(profile.words[0])}, taken as missing"


def _choose_for_lists(profile: Profile) -> Choice:
    depth, element = arrays.nesting(profile.type)
    if depth == 1 and arrays.is_text(element):
        return Choice("categories")
    if not arrays.is_numeric(element):
        return Choice(None, f"of the type {str(profile.type)[:40]}")
    if not profile.is_fixed:
        return Choice(None, "arrays that differ in length")
    if depth > 1 or profile.longest[0] > _LONGEST_ARRAY:
        return Choice(None, f"nested, or longer than {_LONGEST_ARRAY:,}")
    return Choice("numbers")


def _feature(name: str, profile: Profile, choice: Choice, number: int) -> Column:
    names = names_of(name, name, number)
    if choice.kind == "categories":
        return Category(name, _MIN_COUNT).described(names, number, profile)
    if choice.kind == "dates":
        return TimeColumn(**names, dates=profile.time_spelling())
    spelling = profile.number_spelling(words_are_missing=True)
    return NumberColumn(**names, is_ranked=True, shape=profile.longest, spelling=spelling)


def _packed(features: list[Column]) -> list[Column]:
    """Pack a wide table's single numbers. The order of its columns means nothing to the model."""
    singles = [each for each in features if type(each) is NumberColumn and not each.shape]
    if len(singles) <= MOST_SEPARATE:
        return features
    packed = {each.name for each in singles}
    return [*(each for each in features if each.name not in packed), PackedColumn.joining(singles)]


def _announce(choices: Mapping[str, Choice]) -> None:
    by_kind = defaultdict(list)
    for name, choice in choices.items():
        by_kind[choice.kind].append(one_line(f"{name} ({choice.remark})" if choice.remark else name))
    for kind in ("numbers", "categories", "dates"):
        if by_kind[kind]:
            say(f"Read as {kind}: {some(by_kind[kind], _NAMES_SHOWN)}.")
    if by_kind[None]:
        say(f"Passed over: {some(by_kind[None], _NAMES_SHOWN)}.")
