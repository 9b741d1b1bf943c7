"""The three ways in which versions 1 and 2 of manifests and cards described their columns, each as a schema."""

from __future__ import annotations

from collections.abc import Sequence

from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.formats.migrations.versions import Content

# Names were matched as they were written, and no word stood for a null.
_AS_WRITTEN = {"match": "exact", "null_words": ()}
# How a CSV file wrote its numbers and dates was not stored.
_UNKNOWN = {"spelling": {"is_known": False}}
_ARROW_NAMES = {"boolean": "bool", "binary": "binary", "string": "string", "double": "double", "float": "float"}


def schema_of(described: Content, classes: Sequence[str], image: Content, *, has_ids: bool) -> Content:
    """`described` has `typed` columns, a `table` of float32, or neither. `image` has an image column's fields."""
    of_images = Schema.of_images(classes, image, has_ids=has_ids).model_dump()
    if typed := described.get("typed"):
        weight = typed.get("weight")
        return {
            "layout": typed["layout"],
            "features": [_feature(feature, image) for feature in typed["features"]],
            "label": typed.get("label") and _label(typed["label"], classes),
            "weight": weight and {"name": "weight", "source": weight, "stored": "weight", "mean": typed["mean_weight"]},
        }
    if table := described.get("table"):
        names = table["features"]
        feature = {"kind": "packed", "name": names[0], "source": names[0], "stored": "features", "members": names}
        return {
            "layout": "joined",
            "features": [feature | _UNKNOWN | {"type": "float32", "shape": [table["width"]]}],
            "label": of_images["label"] | {"source": table["label"]} if classes else _label_of_table(table),
        }
    return of_images


def _feature(old: Content, image: Content) -> Content:
    new = {key: old.get(key) for key in ("name", "stored", "shape", "size", "file")}
    new |= {"kind": old["kind"], "source": old["column"], "given_type": _ARROW_NAMES.get(old.get("given_type", ""))}
    if old["kind"] == "category":
        return new | {"type": old["type"], "min_count": old["min_count"]} | _AS_WRITTEN
    if old["kind"] in ("numbers", "time"):
        new |= {"type": old["type"], "is_ranked": old["type"] == "float64", "quantiles": old.get("quantiles")}
        new |= {"spelling": {"is_known": False, "has_truths": old["type"] == "bool"}}
    if old["kind"] == "time":
        new |= {"dates": {"is_known": False}}
    if members := old.get("packed"):
        return new | {"kind": "packed", "members": members, "widths": [1] * len(members)}
    if old["kind"] == "numbers":
        return new | {"kind": "number"}
    return new | image if old["kind"] == "image" else new


def _label(old: Content, classes: Sequence[str]) -> Content:
    new = {"name": "label", "source": old["column"], "stored": "label"}
    if old["kind"] == "numbers":
        same = {key: old.get(key) for key in ("shape", "is_whole", "is_one_hot", "range", "means", "deviations")}
        own_type = "int64" if old["is_integer"] else "float32"
        new |= same | _UNKNOWN
        return new | {"kind": "number label", "own_type": own_type, "is_scaled": bool(old.get("means"))}
    new |= {"kind": old["kind"], "classes": classes, "separator": old.get("separator")} | _AS_WRITTEN
    return new if old["has_names"] else new | {"type": "double", "match": "number"}


def _label_of_table(table: Content) -> Content:
    shape = [table["label_width"]] if table["label_width"] > 1 else []
    described = {"column": table["label"], "kind": "numbers", "shape": shape, "is_integer": False, "is_one_hot": False}
    return _label(described | {"is_whole": table["whole_labels"], "range": table["label_range"]}, ())
