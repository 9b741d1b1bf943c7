"""Packs a wide table's columns of single numbers into arrays. Spark takes minutes to plan thousands of columns."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sparkdl_sync.dataset.typed import Feature, Layout

_MOST_UNPACKED = 100


def packed(features: Sequence[Feature], layout: Layout) -> list[Feature]:
    """Give features that reach a model as these would. Where each is an argument of its own, none is packed."""
    if layout not in ("table", "joined") or sum(map(_is_single_number, features)) <= _MOST_UNPACKED:
        return list(features)
    # The order of its columns means nothing to `tabular`.
    ordered = sorted(features, key=_is_single_number) if layout == "table" else features
    result: list[Feature] = []
    for are_numbers, run in itertools.groupby(ordered, _is_single_number):
        first, *others = run
        if not are_numbers or not others:
            result += [first, *others]
            continue
        names = tuple(each.column for each in (first, *others))
        kind = "float64" if layout == "table" else "float32"
        result.append(
            first.model_copy(update={"packed": names, "shape": (len(names),), "type": kind, "given_type": None})
        )
    return result


def _is_single_number(feature: Feature) -> bool:
    return feature.kind == "numbers" and not feature.shape
