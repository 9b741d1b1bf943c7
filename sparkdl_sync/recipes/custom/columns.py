"""Decides how a table's columns reach a user's own model: by name, or joined into one tensor."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import pyarrow as pa

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.packed import PackedColumn
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.schema import names_of
from sparkdl_sync.columns.sparse import SparseColumn
from sparkdl_sync.columns.traits import EXACT_IN_FLOAT32, Trait
from sparkdl_sync.config.schema import Data
from sparkdl_sync.console import say, some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.features import LONG_VECTOR, Features
from sparkdl_sync.recipes.labels import label_by_type
from sparkdl_sync.recipes.selection import ModelNeeds, Selection


def joined_features(features: Features, selection: Selection, data: Data) -> Features:
    """Make one tensor of a list of features, and warn of what float32 loses."""
    profiles = features.profiles
    label = selection.label and label_by_type(selection.label, profiles[selection.label], data)
    numeric_label = label.source if isinstance(label, NumberColumn) else None
    _check_large_integers([each.source for each in features.columns], numeric_label, profiles, selection.needs)
    return Features("joined", _joined(features.columns, profiles), profiles)


def _joined(features: Sequence[Column], profiles: Mapping[str, Profile]) -> list[Column]:
    """Give a list of features as float32, with neighbouring dense ones packed."""
    is_sequence = len(features) == 1 and len(features[0].shape) > 1
    if not is_sequence and (ragged := [each.source for each in features if each.is_ragged]):
        least, most = profiles[ragged[0]].lengths[0] or (0, 0)
        raise UsageError(
            f"The column {ragged[0]} has {least} to {most} values in a row. Pad it; "
            "or give a dict of features, in which it is padded for you."
        )
    as_floats = []
    for number, feature in enumerate(features):
        if isinstance(feature, SparseColumn) and feature.width <= LONG_VECTOR:
            feature = NumberColumn.of(names_of(feature.name, feature.source, number), profiles[feature.source])
        as_floats.append(feature.changed(type="float32") if isinstance(feature, NumberColumn) else feature)
    result: list[Column] = []
    for are_flat, run in itertools.groupby(
        as_floats, lambda each: isinstance(each, NumberColumn) and len(each.shape) < 2
    ):
        columns: list[NumberColumn] = list(run)  # type: ignore[arg-type]
        result += [PackedColumn.joining(columns)] if are_flat and len(columns) > 1 else columns
    return result


def _check_large_integers(
    sources: Sequence[str], label: str | None, profiles: Mapping[str, Profile], needs: ModelNeeds
) -> None:
    """Name the columns with whole numbers that float32 cannot tell from their neighbours."""
    large = [name for name in sources if _has_large_integers(profiles[name])]
    if needs.has_embeddings and len(large) == len(sources):
        raise UsageError(
            f"The column {some(large)} has ids above {EXACT_IN_FLOAT32:,}, which would merge with their neighbours: "
            f"a list of features reaches the model as float32. Give features={{'id': sds.Category({large[0]!r})}}, "
            f"or {{'id': {large[0]!r}}} for the ids as they are."
        )
    if large:
        say(
            f"Warning: there are whole numbers above {EXACT_IN_FLOAT32:,} in {some(large)}. "
            "The model gets features as float32, in which such numbers merge with their neighbours. "
            "Give ids in a dict of features, which keeps their type; shift or scale quantities."
        )
    if label and _has_large_integers(profiles[label]):
        say(
            f"Warning: the label {label} has whole numbers above {EXACT_IN_FLOAT32:,}, which lose their last digits "
            "in float32. Shift or scale it."
        )


def _has_large_integers(profile: Profile) -> bool:
    """A column of float32 has nothing more to lose."""
    is_float32 = arrays.nesting(profile.type)[1] == pa.float32()
    return bool(profile[Trait.LARGE]) and not profile[Trait.LARGE_FRACTION] and not is_float32
