"""How a user says that a column is more than numbers, as with `sds.Category("id")`."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import ClassVar

from sparkdl_sync.columns.column import Column, Names
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.errors import UsageError

DECLARATIONS: dict[str, type[Declared]] = {}


@dataclass(frozen=True)
class Declared(abc.ABC):
    """Names a column of the user's table, and its kind."""

    needs_profile: ClassVar[bool] = False  # or else the column's type is all that `described` is told
    can_be_label: ClassVar[bool] = False

    column: str

    def __init_subclass__(cls) -> None:
        DECLARATIONS[cls.__name__] = cls

    @abc.abstractmethod
    def described(self, names: Names, number: int, profile: Profile) -> Column:
        """Decide the column's rule. `number` tells its files from those of the other columns."""


# A plain name stands for a column of numbers, in its own type and shape.
Source = str | Declared


def column_of(source: Source) -> str:
    """Name the column that a feature or a label comes from."""
    return source if isinstance(source, str) else source.column


def require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise UsageError(f"{name} is {value!r}; use a whole number, 1 or more.")
