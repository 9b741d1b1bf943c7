"""How people write names, and the absence of a value."""

from __future__ import annotations

import unicodedata

# Programs write these for a null. Among names, other spellings may be meant, as Na is for sodium.
NULL_WORDS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N")
# Among numbers or dates, these stand for no value, in any letter case.
MISSING = frozenset(
    [*map(str.casefold, NULL_WORDS), "none", "nat", "?", "-", "#div/0!", "#value!", "#ref!", "#num!"]
    + [f"{sign}{word}" for sign in ("", "-", "+") for word in ("inf", "infinity")]
)
TRUTHS = {"false": 0.0, "true": 1.0}
_CHARACTERS_SHOWN = 40


def trimmed(text: str) -> str:
    """Drop the spaces around a text, and join its accents to their letters."""
    return unicodedata.normalize("NFC", text.strip())


def loose(text: str) -> str:
    """Give a key that ignores letter case, spacing and the width of letters."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def is_no_label(text: str) -> bool:
    """Tell whether a label's cell stands for none."""
    return text.strip() in NULL_WORDS


def shown(text: str) -> str:
    """Quote the start of a cell, for a message."""
    return repr(text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}...")
