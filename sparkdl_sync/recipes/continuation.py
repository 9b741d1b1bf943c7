"""Reads today's table as an earlier model read its own, so that the model's weights keep their meaning."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from sparkdl_sync.columns.column import Column, Inheritance
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.console import some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.origins import Origin

_NAMES_SHOWN = 30


def following(
    origin: Origin, schema: Schema, files: Mapping[str, bytes], tables: Collection[int] = ()
) -> tuple[Schema, dict[str, bytes]]:
    """Give the columns and their files. `tables` has the rows of the model's embeddings, if it is already made."""
    inheritance = Inheritance(origin.files, files, tables)
    # Files that belong to no column describe the model.
    kept = {
        name: content if name in schema.files else origin.files.get(name, content) for name, content in files.items()
    }
    features = []
    for feature, old in twins(schema, origin.columns):
        column, own = feature.following(old, inheritance)
        features.append(column)
        kept |= own
    label = schema.label
    if label and (old_label := origin.columns.label) and is_same_label(label.source, origin):
        label = label.following(old_label, inheritance)[0] if label.kind == old_label.kind else label
    return schema.changed(features=tuple(features), label=label), kept


def is_same_label(source: str, origin: Origin) -> bool:
    """Tell whether a column is the one that the earlier model predicted."""
    return origin.columns.label is not None and origin.columns.label.source.casefold() == source.casefold()


def twins(schema: Schema, old: Schema) -> list[tuple[Column, Column]]:
    """Pair each feature with the earlier model's, in that model's order. Other features are refused."""
    ours = _kinds(schema)
    theirs = _kinds(old)
    if len(ours) == len(theirs) == 1 and "table" not in (schema.layout, old.layout):
        theirs = dict(zip(ours, theirs.values(), strict=True))  # The only feature may have any name.
    _require_alike(ours, theirs, schema)
    if schema.layout == old.layout == "named" and len(ours) > 1:
        by_name = {feature.name: feature for feature in schema.features}
        return [(by_name[feature.name], feature) for feature in old.features]
    if list(ours) != list(theirs) or len(schema.features) != len(old.features):
        raise UsageError(
            f"The earlier model took its features in the order {some(list(theirs), _NAMES_SHOWN)}. "
            "Give them as they were given then."
        )
    return list(zip(schema.features, old.features, strict=True))


def _require_alike(ours: Mapping[str, str], theirs: Mapping[str, str], schema: Schema) -> None:
    faults = [f"{name} is new" for name in ours if name not in theirs]
    faults += [f"{name} is missing" for name in theirs if name not in ours]
    faults += [
        f"{name} was {theirs[name]}, and is now {kind}" for name, kind in ours.items() if theirs.get(name, kind) != kind
    ]
    if faults:
        setting = "data.features" if schema.layout == "table" else "features="
        raise UsageError(
            f"The earlier model had other features: {'; '.join(faults[:_NAMES_SHOWN])}. For init_from=, give the same "
            f"({some(list(theirs), _NAMES_SHOWN)}) with {setting}. For others, train a new model."
        )


def _kinds(schema: Schema) -> dict[str, str]:
    """Say what each feature is, by the name that ties it to its weights."""
    if schema.layout == "named":
        return {feature.name: _kind(feature) for feature in schema.features}
    return {source.casefold(): _kind(feature) for feature in schema.features for source in feature.sources}


def _kind(feature: Column) -> str:
    if feature.kind not in ("number", "packed", "sparse"):
        return f"of the kind {feature.kind}"
    if not feature.is_fitted:
        return "plain numbers"
    return f"{feature.width} ranked numbers" if feature.kind == "number" and feature.shape else "a ranked number"
