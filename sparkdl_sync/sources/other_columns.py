"""The columns of a table that a model does not get. One may tell whose rows they are, as a patient's id does."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl_sync.columns import arrays, hashing, number_text, time_text
from sparkdl_sync.columns.spelling import MISSING, loose
from sparkdl_sync.text import storable

NO_KEY = np.uint64(0)
_MOST_COLUMNS = 20
_LONGEST_ID = 100
_ID_WORDS = frozenset(
    "id uuid guid key account case client customer device member patient person session speaker student study "
    "subject user video".split()
)


def words_of(name: str) -> list[str]:
    """Split a column's name, in any case, into its words."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def is_named_like_an_id(name: str) -> bool:
    return not _ID_WORDS.isdisjoint(words_of(name))


def possible_ids(fields: Iterable[pa.Field], used: Collection[str | None]) -> tuple[str, ...]:
    """Choose among the columns that are not used. Of a wide table, those that are named like ids come first."""
    fields = list(fields)
    taken = {loose(name) for name in used if name}
    spellings = [loose(field.name) for field in fields]
    names = [
        field.name
        for field, name in zip(fields, spellings, strict=True)
        if (arrays.is_text(field.type) or arrays.is_numeric(field.type)) and name not in taken
        if spellings.count(name) == 1
    ]
    return tuple(sorted(names, key=lambda name: (not is_named_like_an_id(name), loose(name)))[:_MOST_COLUMNS])


def keys_of(cells: pa.Array) -> hashing.Hashes:
    """Hash ids alike whether they come as numbers or as text. A fraction, a date or a long text has no key."""
    if pa.types.is_floating(cells.type):
        cells = number_text.whole_numbers(cells, cells.to_numpy(zero_copy_only=False).astype(np.float64))
    texts = pc.replace_substring_regex(pc.utf8_trim_whitespace(cells.cast(pa.string())), r"^(-?[0-9]+)\.0*$", r"\1")
    has_no_key = (
        arrays.flags(texts.is_null())
        | arrays.flags(pc.is_in(pc.utf8_lower(texts), pa.array(MISSING)))
        | arrays.flags(pc.match_substring_regex(texts, r"^-?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?$"))
        | arrays.flags(pc.greater(pc.utf8_length(texts), _LONGEST_ID))
        | arrays.flags(time_text.plain_seconds(texts).is_valid())
    )
    is_whole = pc.match_substring_regex(texts, r"^(0|-?[1-9][0-9]{0,17})$")
    # Numbers are hashed by numpy, which is far quicker.
    of_numbers = hashing.hashes_of(pc.if_else(is_whole, texts, None).cast(pa.int64()))
    of_words = hashing.hashes_of(pc.if_else(has_no_key | arrays.flags(is_whole), None, texts))
    return np.where(has_no_key, NO_KEY, np.where(arrays.flags(is_whole), of_numbers, of_words))


def joined(cells: Iterable[object]) -> str:
    """Put a row's cells in one short text, because the driver holds one for every image."""
    texts = ("" if cell is None else storable(str(cell)).replace("\t", " ") for cell in cells)
    return "\t".join(text if len(text) <= _LONGEST_ID else "" for text in texts)


def keys_in(rows: Sequence[str], names: Sequence[str]) -> dict[str, hashing.Hashes]:
    """Give each column's keys, from rows that were joined."""
    if not names:
        return {}
    cells = pc.split_pattern(pa.array(rows, pa.string()), "\t")
    return {name: keys_of(pc.list_element(cells, number)) for number, name in enumerate(names)}
