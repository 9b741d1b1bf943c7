"""The base of what is stored as JSON."""

from __future__ import annotations

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A value that never changes."""

    model_config = ConfigDict(frozen=True)

    def changed(self, **fields: Any) -> Self:
        """Give a copy with other values in some fields."""
        return self.model_copy(update=fields)
