"""Writes the _common_metadata file that makes a folder of Parquet a Petastorm dataset.

Petastorm keeps its schema as a pickle of its own classes, and needs pyarrow 14 or older. The pickle
is assembled from opcodes here, so that writing a dataset does not need Petastorm.
"""

from __future__ import annotations

import io
import json
import pickle
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_sync.data.dataset.manifest import Split

SCHEMA = pa.schema(
    [pa.field("id", pa.string(), False), pa.field("image", pa.binary(), False), pa.field("label", pa.int64(), False)]
)


class _Opcodes(bytes):
    """A value that is already pickled."""


def common_metadata(split: Split, shape: tuple[int | None, ...]) -> bytes:
    """Give the file's content for a split whose images have this shape."""
    counts = {file.name: len(file.row_groups) for file in split.files}
    keys = {
        b"dataset-toolkit.unischema.v1": _unischema(shape),
        b"dataset-toolkit.num_row_groups_per_file.v1": json.dumps(counts).encode(),
    }
    buffer = io.BytesIO()
    pq.write_metadata(SCHEMA.with_metadata(keys), buffer)
    return buffer.getvalue()


def _unischema(image_shape: tuple[int | None, ...]) -> bytes:
    # Petastorm's decoder goes by each image's own header, whatever codec is named.
    codec = _instance("petastorm.codecs", "CompressedImageCodec", {"_image_codec": ".jpeg", "_quality": 95})
    fields = {
        name: _call("petastorm.unischema", "UnischemaField", name, _name("numpy", kind), shape, coder, False)
        for name, kind, shape, coder in [
            ("id", "str_", (), None),
            ("image", "uint8", image_shape, codec),
            ("label", "int64", (), None),
        ]
    }
    ordered = _call("collections", "OrderedDict", tuple(fields.items()))
    schema = _instance("petastorm.unischema", "Unischema", {"_name": "Images", "_fields": ordered, **fields})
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
