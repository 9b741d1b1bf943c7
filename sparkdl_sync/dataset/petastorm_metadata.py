"""Writes the _common_metadata file that makes a folder of Parquet a Petastorm dataset.

Petastorm keeps its schema as a pickle of its own classes, and needs pyarrow 14 or older. The pickle
is assembled from opcodes here, so that writing a dataset does not need Petastorm.
"""

from __future__ import annotations

import io
import json
import pickle
from collections.abc import Iterable, Mapping

import pyarrow.parquet as pq

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.category import CategoryColumn
from sparkdl_sync.columns.image import ImageColumn
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.dataset.manifest import Split

_NUMPY_TYPES = {
    "binary": "bytes_",
    "bool": "bool_",
    "int32": "int32",
    "int64": "int64",
    "float": "float32",
    "double": "float64",
    "string": "str_",
}


class _Opcodes(bytes):
    """A value that is already pickled."""


def common_metadata(split: Split, schema: Schema, passed_over: Iterable[str] = ()) -> bytes:
    """Give the file's content for a split. Petastorm fails on any other file there, unless it is `passed_over`."""
    by_name = {column.stored: column for column in schema.columns}
    # Petastorm's decoder goes by each image's own header, whatever codec is named.
    codec = _instance("petastorm.codecs", "CompressedImageCodec", {"_image_codec": ".jpeg", "_quality": 95})
    fields = {}
    for field in schema.arrow_schema():
        column = by_name.get(field.name)
        depth, kind = arrays.nesting(field.type)
        if isinstance(column, ImageColumn):
            shape = (None, None) if column.is_grey else (None, None, 3)
            fields[field.name] = _field(field.name, "uint8", shape, codec, False)
        elif column and column.is_map:
            fields[field.name] = _field(field.name, "uint16", (None, None), codec, False)
        else:
            # Petastorm converts each value to its numpy type, and only `object_` takes a null id.
            numpy_type = "object_" if isinstance(column, CategoryColumn) else _NUMPY_TYPES[str(kind)]
            fields[field.name] = _field(field.name, numpy_type, (None,) * depth, None, field.nullable)
    counts = dict.fromkeys(passed_over, 0) | {file.name: len(file.row_groups) for file in split.files}
    keys = {
        b"dataset-toolkit.unischema.v1": _unischema("Images" if schema.has_ids else "Rows", fields),
        b"dataset-toolkit.num_row_groups_per_file.v1": json.dumps(counts).encode(),
    }
    buffer = io.BytesIO()
    pq.write_metadata(schema.arrow_schema().with_metadata(keys), buffer)
    return buffer.getvalue()


def _field(name: str, numpy_type: str, shape: tuple[int | None, ...], codec: object, is_nullable: bool) -> _Opcodes:
    return _call("petastorm.unischema", "UnischemaField", name, _name("numpy", numpy_type), shape, codec, is_nullable)


def _unischema(title: str, fields: Mapping[str, _Opcodes]) -> bytes:
    ordered = _call("collections", "OrderedDict", tuple(fields.items()))
    schema = _instance("petastorm.unischema", "Unischema", {"_name": title, "_fields": ordered, **fields})
    return pickle.PROTO + b"\x02" + schema + pickle.STOP


def _value(value: object) -> bytes:
    if isinstance(value, _Opcodes):
        return value
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(_value, value)) + pickle.TUPLE
    if isinstance(value, str):
        return pickle.BINUNICODE + len(value.encode()).to_bytes(4, "little") + value.encode()
    return pickle.dumps(value, protocol=2)[2:-1]


def _name(module: str, name: str) -> _Opcodes:
    return _Opcodes(pickle.GLOBAL + f"{module}\n{name}\n".encode())


def _call(module: str, name: str, *arguments: object) -> _Opcodes:
    return _Opcodes(_name(module, name) + _value(arguments) + pickle.REDUCE)


def _instance(module: str, name: str, attributes: Mapping[str, object]) -> _Opcodes:
    state = pickle.MARK + b"".join(_value(key) + _value(value) for key, value in attributes.items()) + pickle.DICT
    return _Opcodes(_name(module, name) + pickle.EMPTY_TUPLE + pickle.NEWOBJ + state + pickle.BUILD)
