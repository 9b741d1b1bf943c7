"""Completes the description of a table's columns with what its rows show."""

from __future__ import annotations

from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as f

from sparkdl_sync.cluster.spark.typed import statistics
from sparkdl_sync.cluster.spark.typed.rows import feature_keys
from sparkdl_sync.dataset import vocabulary
from sparkdl_sync.dataset.typed import Label, Typed
from sparkdl_sync.errors import UsageError


def fitted(rows: DataFrame, typed: Typed, *, for_recipe: bool) -> tuple[Typed, dict[str, bytes]]:
    """Add what the training split says of the columns, and give the files of the vocabularies."""
    train = rows.where("split = 'train'")
    keys = feature_keys(typed)
    label, largest_ids = _ranges(rows, typed)
    scaled = label if for_recipe and label and label.kind == "numbers" and not label.is_flags else None
    widths = {
        key: feature.width if feature.shape else None for key, feature in keys.items() if feature.type == "float64"
    }
    if scaled:
        widths["label"] = scaled.width if scaled.shape else None
    if typed.weight:
        widths["weight"] = None
    summaries = statistics.summaries(train, widths)
    values = statistics.vocabularies(train, {key: each for key, each in keys.items() if each.kind == "category"})

    found: dict[str, dict[str, Any]] = {feature.name: {} for feature in typed.features}
    for key, feature in keys.items():
        if key in values:
            found[feature.name]["size"] = len(values[key]) + 1
        elif key in summaries:
            found[feature.name]["quantiles"] = tuple(summary.quantiles for summary in summaries[key])
        elif feature.kind == "sparse":
            found[feature.name]["size"] = feature.width
        elif largest_ids.get(key) is not None:
            found[feature.name]["size"] = largest_ids[key] + 1
    if scaled:
        means = tuple(summary.mean for summary in summaries["label"])
        deviations = tuple(summary.deviation for summary in summaries["label"])
        label = scaled.model_copy(update={"means": means, "deviations": deviations})
    features = tuple(feature.model_copy(update=found[feature.name]) for feature in typed.features)
    mean_weight = (summaries["weight"][0].mean or 1.0) if typed.weight else 1.0
    files = {str(keys[key].file): vocabulary.dumps(own) for key, own in values.items()}
    return typed.model_copy(update={"features": features, "label": label, "mean_weight": mean_weight}), files


def _ranges(rows: DataFrame, typed: Typed) -> tuple[Label | None, dict[str, int]]:
    """Give the label with what its numbers are like, and the largest value of each feature of whole numbers."""
    label = typed.label
    integers = {
        key: each for key, each in feature_keys(typed).items() if each.kind == "numbers" and each.type == "int64"
    }
    measures = {key: f.max(f.array_max(key) if feature.shape else f.col(key)) for key, feature in integers.items()}
    if typed.weight:
        measures["weight"] = f.max(f.when(f.col("split") == "train", f.col("weight")))
    if label and label.kind == "numbers":
        values = f.col("label") if label.shape else f.array("label")
        measures |= {
            "least": f.min(f.array_min(values)),
            "most": f.max(f.array_max(values)),
            "whole": f.min(f.forall(values, lambda value: value == f.rint(value))),
            "one": f.min(f.size(f.filter(values, lambda value: value != 0)) == 1),
        }
    seen = dict(zip(measures, rows.agg(*measures.values()).collect()[0], strict=True)) if measures else {}
    if typed.weight and not seen["weight"]:
        raise UsageError(f"The column {typed.weight} is 0 in every training row, so there is nothing to learn.")
    if label and label.kind == "numbers":
        label = label.model_copy(update={"range": (seen["least"], seen["most"]), "is_whole": seen["whole"]})
        label = label.model_copy(update={"is_one_hot": label.is_flags and seen["one"]})
    return label, {key: seen[key] for key in integers}
