"""How a user says that a column is more than numbers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from sparkdl_sync.errors import UsageError


@dataclass(frozen=True)
class Category:
    """A column of ids or names, or of lists of them. The model gets their indices in a vocabulary.

    Index 0 is for null, and for values that the training split has fewer than `min_count` times.
    """

    column: str
    min_count: int = 1

    def __post_init__(self) -> None:
        _require_count("min_count", self.min_count)


@dataclass(frozen=True)
class Text:
    """A column of text. The model gets a dict of `input_ids` and `attention_mask`.

    `tokenizer` is a Hugging Face model's name or folder. A text is cut after `max_tokens`, or at that model's
    own limit. It is padded on the right, except for XLNet.
    """

    column: str
    tokenizer: str
    max_tokens: int = 256

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokenizer", os.fspath(self.tokenizer))
        _require_count("max_tokens", self.max_tokens)


@dataclass(frozen=True)
class Image:
    """A column of encoded images, or of their paths. The model gets them as the `image` settings prepare them."""

    column: str


# A plain name stands for a column of numbers, in its own type and shape.
Source = str | Category | Text | Image
_KINDS = {kind.__name__: kind for kind in (Category, Text, Image)}


def column_of(source: Source) -> str:
    """Name the column that a feature comes from."""
    return source if isinstance(source, str) else source.column


def to_plain(features: Mapping[str, Any]) -> dict[str, Any]:
    """Give a dict of features in JSON's types, so that a Spark ML stage can save it."""
    return {
        name: source if isinstance(source, str) else {"kind": type(source).__name__, **asdict(source)}
        for name, source in checked(features).items()
    }


def checked(features: Mapping[str, Any]) -> dict[str, Source]:
    """Check a dict of features, which may have come from `to_plain`."""
    if not features:
        raise UsageError('features is empty. Name at least one, as in features={"x": "price"}.')
    sources = {}
    for name, given in features.items():
        source = given
        if isinstance(given, Mapping) and given.get("kind") in _KINDS:
            source = _KINDS[given["kind"]](**{key: value for key, value in given.items() if key != "kind"})
        if not isinstance(name, str) or not isinstance(source, Source):
            raise UsageError(
                f"The feature {name!r} is {source!r}. Give a column's name, or sds.Category, sds.Text or sds.Image."
            )
        sources[name] = source
    return sources


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise UsageError(f"{name} is {value!r}; use a whole number, 1 or more.")
