"""A dataset's manifest and rows. Before version 3 a manifest had no schema, and a table might be stored as bytes."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from sparkdl_sync.columns import arrays
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.migrations.schemas import schema_of
from sparkdl_sync.formats.migrations.versions import Content, read_versioned
from sparkdl_sync.storage import Location

VERSION = 3


def read(file: Location) -> Content:
    try:
        return read_versioned(file, VERSION, {2: _with_schema})
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{file} is damaged at {error}. Prepare the dataset again.") from None


def has_other_hashes(version: int) -> bool:
    """Tell whether the table behind such a dataset has another fingerprint today, because Spark hashed its rows."""
    return version < 3


def has_former_split(version: int) -> bool:
    """Tell whether such a dataset held out images by their names, and validates on any copies of training images."""
    return version < 3


def upgraded_rows(table: pa.Table, stored: pa.Schema) -> pa.Table:
    """Give a row group in a schema's types. A table of numbers had the bytes of float32, and of float64 labels."""
    for number, field in enumerate(table.schema):
        if pa.types.is_fixed_size_binary(field.type):
            wanted = stored.field(field.name).type
            content = b"".join(table[number].to_pylist())
            values = pa.array(np.frombuffer(content, np.float64 if field.name == "label" else np.float32))
            lengths = np.full(len(table), len(values) // len(table))
            column = arrays.as_lists(values, lengths) if arrays.is_list(wanted) else values.cast(wanted)
            table = table.set_column(number, field.name, column)
    return table


def _with_schema(manifest: Content) -> Content:
    least, most = manifest["side_range"]
    image: Content = {key: manifest[key] for key in ("exif_orientation", "max_side") if key in manifest}
    image["sides"] = (least, manifest["typical_side"], most)
    return manifest | {"schema": schema_of(manifest, manifest["classes"], image, has_ids=True)}
