"""What a user has asked a run to take from a table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from sparkdl_sync.columns.declared import Source
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.sources.table import Table


@dataclass(frozen=True)
class Selection:
    table: Table
    features: Sequence[str] | Mapping[str, Source]  # If it is empty, the recipe chooses.
    label: str | None  # in the table's own spelling, as is `weight`
    weight: str | None
    # Profiles some columns, and the label and the weight with them. Each call is a pass over the table.
    survey: Callable[[Sequence[str]], dict[str, Profile]]

    @property
    def sources(self) -> dict[str, Source]:
        """The features by their names."""
        return dict(self.features) if isinstance(self.features, Mapping) else {name: name for name in self.features}

    @property
    def others(self) -> list[str]:
        """The columns besides the label and the weight."""
        return [name for name in self.table.names if name not in (self.label, self.weight)]
