"""Decides the rule of each feature that a user has named."""

from __future__ import annotations

from collections.abc import Mapping

from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.declared import Declared, Source, column_of
from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.schema import names_of
from sparkdl_sync.columns.sparse import SparseColumn
from sparkdl_sync.columns.traits import Trait
from sparkdl_sync.recipes.selection import Selection

# Vectors that are longer than this stay sparse if any row is, and shorter ones if every row is.
LONG_VECTOR = 4096


def profiles_for(selection: Selection, sources: Mapping[str, Source]) -> dict[str, Profile]:
    """Survey the columns whose rule depends on their values. Of the others, only the type is known."""
    fields = [(selection.table.field(column_of(source)), source) for source in sources.values()]
    surveyed = [field.name for field, source in fields if isinstance(source, str) or source.needs_profile]
    return {field.name: Profile(field.type) for field, _ in fields} | selection.survey(surveyed)


def named_features(
    selection: Selection, sources: Mapping[str, Source], profiles: Mapping[str, Profile]
) -> list[Column]:
    """Describe a dict of features. Their vocabularies and statistics are yet to be found."""
    features = []
    for number, (name, source) in enumerate(sources.items()):
        column = selection.table.field(column_of(source)).name
        names = names_of(name, column, number)
        profile = profiles[column]
        if isinstance(source, Declared):
            features.append(source.described(names, number, profile))
        elif _stays_sparse(profile):
            features.append(SparseColumn(**names, shape=profile.longest, size=profile.longest[0]))
        else:
            features.append(NumberColumn.of(names, profile))
    return features


def _stays_sparse(profile: Profile) -> bool:
    sparse = profile[Trait.SPARSE]
    return sparse == profile.rows or (sparse > 0 and profile.longest[0] > LONG_VECTOR)
