"""Decides what a table's label is: a class, several tags, or numbers."""

from __future__ import annotations

import math
import re

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.classes import ClassColumn, ClassType, TagsColumn
from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.nominal import Match
from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.schema import names_of_label
from sparkdl_sync.columns.spelling import shown
from sparkdl_sync.columns.traits import Trait
from sparkdl_sync.config.schema import Data
from sparkdl_sync.console import say
from sparkdl_sync.errors import UsageError

# So few whole numbers are taken for classes.
FEW_VALUES = 20
# `user_id`, `userId` and `ID`, but not `paid`; and what Spark and pandas call a column with no title.
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|uuid|guid|code)$|^(index|_c0|unnamed: 0)$)|[a-z](Id|ID|Key|Code)$")
_MOST_CODES = 200
_LEAST_ROWS_OF_A_CODE = 10
_LEAST_ROWS_TO_JUDGE = 50
_SETTLE = "Set data.task=classification or data.task=regression."


def label_by_type(source: str, profile: Profile, data: Data) -> Column:
    """Describe the label of a user's own model, whose outputs decide what numbers mean."""
    if tags := _tags(source, profile, data):
        return tags
    if not arrays.is_text(profile.type):
        return _numbers(source, profile)
    # Whoever gives a few numbers as strings means them as names.
    is_quantity = not profile.is_declared or (profile.has_fractions and profile.variety.distinct > FEW_VALUES)
    return _numbers(source, profile) if profile.are_numbers and is_quantity else _classes(source, profile)


def label_by_values(source: str, profile: Profile, data: Data) -> Column:
    """Describe a recipe's label. Its values tell classes from a quantity, unless `data.task` says."""
    if tags := _tags(source, profile, data):
        return tags
    is_single = arrays.is_scalar(profile.type) and not arrays.is_time(profile.type)
    if is_single and (data.task == "classification" or (data.task == "auto" and _are_classes(source, profile))):
        return _classes(source, profile)
    if is_single and profile.words and not profile.all_are(Trait.TRUTH):
        raise UsageError(
            f"The label {source} holds {shown(profile.words[0])}, which is no number. "
            "Mend such values, or set data.task=classification."
        )
    return _numbers(source, profile).changed(is_scaled=True)


def are_codes(profile: Profile) -> bool:
    """Tell whether numbers are written as only codes are: with leading zeros, or among others that have letters."""
    has_letters = 200 * profile[Trait.CODE] > profile[Trait.GIVEN]
    return bool(profile[Trait.PADDED]) or (has_letters and not profile.has_fractions)


def _are_classes(source: str, profile: Profile) -> bool:
    distinct = profile.variety.distinct
    if 2 * profile[Trait.NUMBER] <= profile[Trait.GIVEN] or are_codes(profile):
        return True
    if profile.has_fractions:
        return False
    if distinct <= FEW_VALUES:
        if profile.are_numbers and distinct > 2:
            say(f"The label {source} has few whole values, taken for classes. If not, set data.task=regression.")
        return True
    if ID_NAME.search(source):
        return True
    # A quantity seldom has a few dozen values of one length. Codes do, and so do years and the prices on a list.
    have_one_length = profile.least >= 100 and int(math.log10(profile.least)) == int(math.log10(profile.most))
    if have_one_length and distinct <= min(_MOST_CODES, profile.variety.values / _LEAST_ROWS_OF_A_CODE):
        raise UsageError(
            f"The label {source} has {distinct} whole values from {profile.least:.0f} to {profile.most:.0f}, "
            f"which may be codes or quantities. {_SETTLE}"
        )
    return False


def _tags(source: str, profile: Profile, data: Data) -> Column | None:
    depth, element = arrays.nesting(profile.type)
    if not data.label_separator and not (depth == 1 and arrays.is_text(element)):
        return None
    match: Match = "exact" if ClassColumn.match_for(profile) == "exact" else "loose"
    return TagsColumn(**names_of_label(source), separator=data.label_separator, match=match)


def _classes(source: str, profile: Profile) -> Column:
    variety = profile.variety
    if variety.values >= _LEAST_ROWS_TO_JUDGE and variety.nearly_all_differ:
        raise UsageError(
            f"The label {source} is different in nearly every row, so it has no classes to learn. "
            "Is it the right column?"
        )
    match = ClassColumn.match_for(profile)
    kind: ClassType = "string"
    if not (arrays.is_text(profile.type) and profile.is_declared):
        kind = "boolean" if match == "truth" else "double" if profile.are_numbers and not profile[Trait.NONE] else kind
    return ClassColumn(**names_of_label(source), match="number" if kind == "double" else match, type=kind)


def _numbers(source: str, profile: Profile) -> NumberLabel:
    element = arrays.nesting(profile.type)[1]
    if not arrays.is_numeric(element) and not arrays.is_text(profile.type):
        raise UsageError(f"The label {source} has the type {profile.type}. Cast it to numbers or to strings.")
    if not profile.is_fixed:
        least, most = profile.lengths[0] or (0, 0)
        raise UsageError(
            f"The label {source} has {least} to {most} values in a row. Pad it; or, if it lists a "
            "row's classes, cast it to array<string>."
        )
    return NumberLabel(
        **names_of_label(source),
        shape=profile.longest,
        spelling=profile.number_spelling(),
        is_whole=not profile.has_fractions,
        own_type=NumberColumn.type_for(profile),
    )
