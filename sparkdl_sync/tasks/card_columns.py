"""Reads from a model's card which columns it takes. No torch is imported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sparkdl_sync.console import say
from sparkdl_sync.dataset.typed import Typed
from sparkdl_sync.errors import UsageError


def trained_columns(card: Mapping[str, Any]) -> Typed | None:
    """Give the typed columns that a model was trained on, if it has such."""
    described = card["preprocessing"].get("columns")
    return Typed(**described) if described else None


def scored_columns(card: Mapping[str, Any]) -> Typed | None:
    """Give the typed columns that scoring reads. A step may have had others too, such as its targets."""
    call = card.get("call", {})
    if call.get("fault"):
        raise UsageError(
            f"The model's forward method does not work on its features ({call['fault']}). "
            "Name its arguments as the features are, or apply run.model yourself."
        )
    typed = trained_columns(card)
    taken = call.get("taken")
    if typed is None or taken is None or (card["preprocessing"]["transform"] and not typed.has_images):
        return typed
    features = tuple(each for each in typed.features if each.name in taken or f"{each.name}_mask" in taken)
    return typed.model_copy(update={"features": features})


def column_names(card: Mapping[str, Any], kind: str | None = None) -> list[str]:
    """Name the columns that a model of a table scores: all, or those of one kind."""
    if typed := scored_columns(card):
        return [name for feature in typed.features if kind in (None, feature.kind) for name in feature.columns]
    return [] if kind else list(card["preprocessing"].get("table", {}).get("features", []))


def carried_columns(card: Mapping[str, Any], features: Typed | None) -> list[str]:
    """Name the columns whose values a model carries: the categories among `features`, and a label of classes."""
    names = [each.column for each in features.features if each.kind == "category"] if features else []
    typed = trained_columns(card)
    if typed and typed.label and typed.label.kind != "numbers":
        names.append(typed.label.column)
    elif "table" in card["preprocessing"] and card["named_labels"]:
        names.append(card["preprocessing"]["table"]["label"])
    return list(dict.fromkeys(names))


def say_carried(subject: object, columns: Sequence[str]) -> None:
    """Tell a user whose values go wherever a model goes."""
    if columns:
        say(f"{subject} carries the values of these columns, for anyone who gets it to read: {', '.join(columns)}.")


def only_image(card: Mapping[str, Any]) -> str | None:
    """Give the stored name of a typed model's image, if it takes nothing else and so can score files."""
    typed = scored_columns(card)
    return typed.features[0].stored if typed and [each.kind for each in typed.features] == ["image"] else None
