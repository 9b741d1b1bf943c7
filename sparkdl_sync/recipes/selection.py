"""What a user has asked a run to take from a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparkdl_sync.columns.declared import Declared, Source
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.sources.survey import survey
from sparkdl_sync.sources.table import Table


class ModelNeeds(NamedTuple):
    """What a user's model says about the data that it needs. Little is known until a factory has had its sizes."""

    arguments: Sequence[str] = ()  # that `forward` cannot do without
    has_embeddings: bool = False
    # Without `label=`: whether a column called label is "needed", taken if it is there ("optional"), or "unused".
    usual_label: str = "needed"


@dataclass(frozen=True)
class Selection:
    table: Table
    val_table: Table | None
    features: Sequence[str] | Mapping[str, Source]  # If it is empty, the recipe chooses.
    label: str | None  # in the table's own spelling, as is `weight`
    weight: str | None
    needs: ModelNeeds
    skips_unlabelled: bool  # whether the rows without a label are left out
    declared_label: Declared | None = None

    @property
    def sources(self) -> dict[str, Source]:
        """The features by their names."""
        return dict(self.features) if isinstance(self.features, Mapping) else {name: name for name in self.features}

    @property
    def others(self) -> list[str]:
        """The columns besides the label and the weight."""
        return [name for name in self.table.names if name not in (self.label, self.weight)]

    def survey(self, names: Sequence[str]) -> dict[str, Profile]:
        """Profile some columns, and the label and the weight with them. Each call is a pass over the table."""
        label = None if self.declared_label and not self.declared_label.needs_profile else self.label
        surveyed = [*names, *filter(None, [label, self.weight])]
        return survey(self.table, self.val_table, surveyed, label if self.skips_unlabelled else None)
