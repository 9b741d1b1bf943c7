"""Tables of images: which columns hold the image and the label, and what their values mean."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sparkdl_sync.columns.arrays import is_text
from sparkdl_sync.columns.image import holds_images
from sparkdl_sync.columns.spelling import is_no_label
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.images import arrays
from sparkdl_sync.sources.other_columns import possible_ids

# In order of preference.
LABEL_COLUMNS = "label labels class class_name category target fine_label class_id label_id digit noun_id y".split()
PATH_COLUMNS = (
    "path file_path filepath image_path img_path filename file_name file image img image_name image_id id".split()
)
_IMAGE_COLUMNS = ("image", "img", "content", "bytes", "jpg", "png")
_NOT_LABELS = ("split", "length", "modificationtime", "id", "idx", "index")


@dataclass(frozen=True)
class ImageColumns:
    """The columns of a table's images and labels, and of its rows' names and splits if it has them."""

    image: str
    label: str
    name: str | None = None
    split: str | None = None
    others: tuple[str, ...] = ()  # that may be ids

    def names(self) -> list[str]:
        """List the columns that have a role."""
        return list(dict.fromkeys(filter(None, [self.image, self.label, self.name, self.split])))

    def wanted(self) -> list[str]:
        """List the columns to read."""
        return list(dict.fromkeys([*self.names(), *self.others]))


def plain_name(title: str) -> str:
    """Give a column's title in lower case, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", title.strip().lower())


def require_column(name: str, names: Sequence[str], where: object) -> str:
    """Give `name` back, unless there is no such column."""
    if name not in names:
        raise UsageError(f"{where} has no column '{name}'.{did_you_mean(name, names)} It has: {', '.join(names)}.")
    return name


def choose_columns(
    schema: pa.Schema,
    where: object,
    image: str | None,
    label: str | None,
    options: tuple[str, str],
    coded: Sequence[str] = (),
) -> ImageColumns:
    """Find the columns that the user did not name, and check those that they did.

    `options` are how the user names the image and the label. `coded` are images by Petastorm's schema.
    """
    image_option, label_option = options
    types = dict(zip(schema.names, schema.types, strict=True))
    if image is None:
        image = image_column(schema, where, image_option, coded)
    require_column(image, schema.names, where)
    if not holds_images(types[image]) and not is_text(types[image]):
        raise UsageError(
            f"The column {image} of {where} has the type {types[image]}; images are bytes, paths or structs."
        )
    paths = _preferred(PATH_COLUMNS, [name for name in types if is_text(types[name])])
    if label is None:
        scalars = [name for name in types if not pa.types.is_nested(types[name]) and name not in (image, paths)]
        unknown = [name for name in scalars if not holds_images(types[name]) and plain_name(name) not in _NOT_LABELS]
        label = _preferred(LABEL_COLUMNS, scalars) or _only(unknown, schema, where, "label", label_option)
    require_column(label, schema.names, where)
    if pa.types.is_nested(types[label]):
        raise UsageError(f"The column {label} of {where} has the type {types[label]}; a label is a number or a name.")
    split = _preferred(["split"], [name for name in types if name != label])
    others = possible_ids(schema, [image, label, split])
    return ImageColumns(image, label, image if is_text(types[image]) else paths, split, others)


def image_column(schema: pa.Schema, where: object, option: str, coded: Sequence[str] = ()) -> str:
    """Find the column of images, or failing that of their paths."""
    holders = [field.name for field in schema if holds_images(field.type)]
    texts = [field.name for field in schema if is_text(field.type)]
    if not holders and not coded and (paths := _preferred(PATH_COLUMNS, texts)):
        return paths
    return _preferred(_IMAGE_COLUMNS, holders) or _only(coded or holders, schema, where, "image", option)


def number_columns(schema: pa.Schema, named: Sequence[str]) -> Sequence[str]:
    """Give those of a table's columns that a list of features takes as numbers. A table of images has none."""
    features = named or [name for name in schema.names if name == "features"]
    kinds = [field.type for field in schema if [field.name.casefold()] == list(map(str.casefold, features))]
    if not kinds:
        return features
    holds_paths = is_text(kinds[0]) and features[0].lower() in PATH_COLUMNS
    return [] if holds_paths or holds_images(kinds[0]) else features


def _preferred(usual_names: Sequence[str], names: Sequence[str]) -> str | None:
    """Give the column that has the first of the usual names, in any spelling."""
    by_plain_name = {plain_name(name): name for name in names}
    return next((by_plain_name[usual] for usual in usual_names if usual in by_plain_name), None)


def _only(candidates: Sequence[str], schema: pa.Schema, where: object, role: str, option: str) -> str:
    if len(candidates) != 1:
        listed = ", ".join(f"{field.name} ({str(field.type)[:20]})" for field in schema)
        raise UsageError(f"Cannot tell which column of {where} is the {role}: it has {listed}. Name it with {option}.")
    return candidates[0]


def label_in(value: Any) -> str | None:
    """Give a cell's label as text, or None. Hugging Face marks a row that has no label with -1."""
    if isinstance(value, bytes):
        value = arrays.load(value).item() if arrays.is_array(value) else value.decode(errors="replace")
    if isinstance(value, float):
        if math.isnan(value):
            return None
        if not value.is_integer():
            raise UsageError(f"A label is {value}, which is no class. Choose a column of whole numbers or names.")
        value = int(value)
    return None if value is None or value == -1 or is_no_label(str(value)) else str(value)


def class_names(schema: pa.Schema, label: str) -> Mapping[int, str]:
    """Give the names of the classes, if the label is a Hugging Face ClassLabel."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        names = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"][label]["names"]
        return {number: str(name).strip() or str(number) for number, name in enumerate(names)}
    return {}
