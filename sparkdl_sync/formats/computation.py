"""What a user's code computes, in a form that can be stored and compared. It holds none of the user's text."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Self

from pydantic import Field

from sparkdl_sync.record import Record


class Result(Record):
    """A few numbers that stand for some tensors, and how far rounding may move them."""

    numbers: tuple[float, ...]
    tolerance: float


class Computation(Record):
    """Each mapping goes by a name that the user will know."""

    results: dict[str, Result] = Field(default_factory=dict)  # on fixed rows, from fixed weights
    # These two tell of the branches that those rows miss.
    source: dict[str, str] = Field(default_factory=dict)  # a digest of each function's
    values: dict[str, str | None] = Field(
        default_factory=dict
    )  # the numbers that the code names; None where using it changes them

    def changes(self, now: Computation) -> Iterator[str]:
        """Name what differs. A name that only one side has is passed over: it may only have been renamed."""
        for name, _, _ in _differences(self.source, now.source):
            yield f"the code of {name}"
        for name, before, after in _differences(self.values, now.values):
            yield f"{name}: {before} -> {after}"
        for name in sorted(self.results.keys() & now.results.keys()):
            old, new = self.results[name], now.results[name]
            if math.dist(old.numbers, new.numbers) > max(old.tolerance, new.tolerance):
                yield f"{name}, on the same rows from the same weights"

    def joined(self, other: Computation) -> Self:
        """Add the entries that only the other has."""
        return self.changed(**{name: getattr(other, name) | getattr(self, name) for name in Computation.model_fields})

    def for_storage(self) -> Self:
        """Digest each name that has a subscript, since a dict's key is a user's text too."""
        return self.changed(values={digest(name) if "[" in name else name: text for name, text in self.values.items()})


def digest(text: str) -> str:
    """Give what is stored in place of a text, which may be a user's secret."""
    return f"#{hashlib.sha256(ascii(text).encode()).hexdigest()[:16]}"


def _differences(old: Mapping[str, str | None], new: Mapping[str, str | None]) -> Iterator[tuple[str, str, str]]:
    """`old` may have a digest in place of any name or value."""
    for name, after in new.items():
        before = old.get(name, old.get(digest(name)))
        if before is not None and after is not None and before not in (after, digest(after)):
            yield name, before, after
