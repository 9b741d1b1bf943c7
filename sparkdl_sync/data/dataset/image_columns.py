"""Tables of images: which columns hold the image and the label, and what their values mean."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkdl_sync.data.images import arrays
from sparkdl_sync.data.images.encode import png
from sparkdl_sync.errors import UsageError, did_you_mean

# In order of preference.
LABEL_COLUMNS = "label labels class class_name category target fine_label class_id label_id digit noun_id y".split()
PATH_COLUMNS = (
    "path file_path filepath image_path img_path filename file_name file image img image_name image_id id".split()
)
_IMAGE_COLUMNS = ("image", "img", "content", "bytes", "jpg", "png")
# These go by name, because pyarrow 14 has no view types.
_BINARY_TYPES = ("binary", "large_binary", "binary_view")
_TEXT_TYPES = ("string", "large_string", "string_view")


@dataclass(frozen=True)
class ImageColumns:
    image: str
    label: str
    name: str | None = None
    split: str | None = None

    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.image, self.label, self.name, self.split])))


def plain_name(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.strip().lower())


def require_column(name: str, names: Sequence[str], where: object) -> str:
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
    """`options` are how the user names the two. `coded` are those that Petastorm's schema marks as images."""
    types = dict(zip(schema.names, schema.types, strict=True))
    by_key = {plain_name(name): name for name in types}

    def named(keys: Sequence[str], among: Sequence[str]) -> list[str]:
        return [by_key[key] for key in keys if by_key.get(key) in among][:1]

    def only(candidates: Sequence[str], role: str, option: str) -> str:
        if len(candidates) != 1:
            listed = ", ".join(f"{name} ({str(kind)[:20]})" for name, kind in types.items() if name != "\0")
            raise UsageError(
                f"Cannot tell which column of {where} is the {role}: it has {listed}. Name it with {option}."
            )
        return candidates[0]

    texts = [name for name, kind in types.items() if is_text(kind)]
    holders = [name for name, kind in types.items() if holds_images(kind)]
    if image is None:
        image = only(
            named(_IMAGE_COLUMNS, holders) or coded or holders or named(PATH_COLUMNS, texts), "image", options[0]
        )
    if require_column(image, list(types), where) not in (*holders, *texts):
        raise UsageError(
            f"The column {image} of {where} has the type {types[image]}; images are bytes, paths or structs."
        )
    name = next(iter(named(PATH_COLUMNS, texts)), None)
    scalars = [n for n, kind in types.items() if not pa.types.is_nested(kind) and n not in (image, name)]
    if label is None:
        unknown = [
            n
            for n in scalars
            if n not in holders and plain_name(n) not in ("split", "length", "modificationtime", "id", "idx", "index")
        ]
        label = only(named(LABEL_COLUMNS, scalars) or unknown, "label", options[1])
    if pa.types.is_nested(types[require_column(label, list(types), where)]):
        raise UsageError(f"The column {label} of {where} has the type {types[label]}; a label is a number or a name.")
    return ImageColumns(image, label, image if image in texts else name, by_key.get("split"))


def image_column(schema: pa.Schema, where: object, option: str) -> str:
    """For a table that need have no labels."""
    labelled = schema.append(pa.field("\0", pa.int64()))
    return choose_columns(labelled, where, None, "\0", (option, "")).image


def holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        fields = {field.name for field in kind}
        return "bytes" in fields or {"data", "height", "width", "nChannels"} <= fields
    return str(kind) in _BINARY_TYPES or bool(pa.types.is_fixed_size_binary(kind))


def image_in(value: Any) -> tuple[bytes | None, str | None]:
    """A cell's encoded image and its path. Either may be missing."""
    if not isinstance(value, dict):
        return (None, value) if isinstance(value, str) else (value, None)
    if "bytes" in value:
        return value["bytes"], value.get("path")
    height = value["height"]
    width = value["width"]
    channels = value["nChannels"]
    if min(height, width, channels) < 1 or len(value["data"]) != height * width * channels:
        return b"Spark could not decode it", value.get("origin")
    pixels = np.frombuffer(value["data"], np.uint8).reshape(height, width, channels)
    # Spark's order is blue, green, red and alpha.
    return png(pixels[:, :, 0] if channels < 3 else pixels[:, :, 2::-1]), value.get("origin")


def label_in(value: Any) -> str | None:
    """-1 is how Hugging Face marks a row with no label."""
    if isinstance(value, bytes):
        value = arrays.load(value).item() if arrays.is_array(value) else value.decode(errors="replace")
    if isinstance(value, float):
        if value == value and not value.is_integer():
            raise UsageError(f"A label is {value}, which is no class. Choose a column of whole numbers or names.")
        value = int(value) if value == value else None
    return None if value is None or value in (-1, "") else str(value)


def class_names(schema: pa.Schema, label: str) -> Mapping[int, str]:
    """Those of a Hugging Face ClassLabel."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        names = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"][label]["names"]
        return {number: str(name).strip() or str(number) for number, name in enumerate(names)}
    return {}


def is_text(kind: pa.DataType) -> bool:
    return str(kind) in _TEXT_TYPES
