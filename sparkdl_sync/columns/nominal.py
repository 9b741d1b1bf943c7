"""What categories and classes share: their values are names, and some spellings are the same name."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl_sync.columns import arrays, hashing, number_text, spelling
from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.traits import Trait

# A few names with capitals within them are brands, and a few single letters are answers such as y and N.
_FEW_NAMES = 12
Match = Literal["number", "truth", "loose", "exact"]


class NominalColumn(Column, abc.ABC):
    """`match` says which spellings are one name: those of one number or truth, those in any case, or only the same."""

    of_spelling = frozenset({"match", "null_words", "type"})

    match: Match = "loose"
    null_words: tuple[str, ...] = spelling.NULL_WORDS
    min_count: int = 1  # A name that training has fewer times is left out of the vocabulary.

    @staticmethod
    def match_for(profile: Profile) -> Match:
        """Decide which spellings are one name. In codes such as base64, and in an alphabet, case matters."""
        if profile.are_numbers and not profile.has_fractions and not profile[Trait.NONE]:
            return "number"
        if profile.all_are(Trait.TRUTH) and not profile[Trait.NONE]:
            return "truth"
        are_many = profile.variety.distinct > _FEW_NAMES
        are_mixed = 4 * profile[Trait.MIXED_CASE] >= profile[Trait.GIVEN] > 0
        is_alphabet = are_many and profile[Trait.LETTER] + profile[Trait.NUMBER] == profile[Trait.GIVEN]
        return "exact" if is_alphabet or (are_mixed and (are_many or profile[Trait.CODE])) else "loose"

    def key(self, name: str) -> str:
        """Give the text that all the spellings of a name share."""
        word = spelling.loose(name)
        if self.match == "exact" and word not in spelling.TRUTHS:
            return spelling.trimmed(name)
        return (self.match == "number" and number_text.canonical(name)) or word

    def keys(self, names: pa.Array) -> pa.Array:
        if pa.types.is_integer(names.type):
            return names.cast(pa.string())
        return arrays.read_distinct(names, self.key, pa.string())[0]

    def names(self, cells: pa.Array) -> pa.Array:
        """Give single values as text. 5.0 is 5, because pandas turns whole numbers with nulls into floats."""
        if pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type):
            numbers, _ = number_text.read_numbers(cells, number_text.NumberSpelling())
            whole = number_text.whole_numbers(cells, numbers).cast(pa.string())
            return pc.coalesce(whole, pc.if_else(np.isnan(numbers), None, cells.cast(pa.string())))
        if pa.types.is_timestamp(cells.type):
            cells = pc.replace_substring_regex(
                cells.cast(pa.timestamp("us"), safe=False).cast(pa.string()), r"\.0+$", ""
            )
        texts = cells.cast(pa.string())
        words = pc.utf8_trim_whitespace(texts)
        is_null = pc.is_in(words, pa.array(self.null_words, pa.string()))
        if self.match in ("number", "truth"):
            is_null = pc.or_(is_null, pc.is_in(pc.utf8_lower(words), pa.array(spelling.MISSING)))
        return pc.if_else(is_null, None, texts)

    def hashes(self, staged: pa.Array) -> hashing.Hashes:
        if not arrays.is_list(staged.type):
            return hashing.hashes_of(self.keys(staged))
        return hashing.hashes_of(arrays.as_lists(self.keys(staged.flatten()), arrays.lengths_of(staged)))

    def in_order(self, names: Sequence[str], by: Callable[[str], str] | None) -> list[str]:
        """Trim and sort names. Those that are numbers go by their value."""
        trimmed = map(spelling.trimmed, names)
        return sorted(trimmed, key=(lambda name: Decimal(self.key(name))) if self.match == "number" else by)

    @abc.abstractmethod
    def with_vocabulary(self, names: Sequence[str]) -> tuple[Self, dict[str, bytes]]:
        """Add the names that were counted, each in its commonest spelling, and give any file that holds them."""
