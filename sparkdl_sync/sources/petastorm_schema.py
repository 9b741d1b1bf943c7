"""Reads which columns of a stock Petastorm dataset are images.

Its schema is a pickle. Only a schema's own classes are admitted, and each is replaced by an inert
record, so nothing is imported or called.
"""

from __future__ import annotations

import io
import pickle
import re
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_sync.errors import UsageError

MAX_BYTES = 16 * 2**20
_MAX_PICKLE_BYTES = 2**20
_ADMITTED = re.compile(
    r"(petastorm|av\.[\w.]*dataset_toolkit)\.(unischema Unischema(Field)?|codecs \w+Codec)"
    r"|pyspark\.sql\.types \w+Type|pyspark\.serializers _restore|collections OrderedDict|decimal Decimal"
    r"|numpy (dtype|u?int\d*|float\d*|bool_?|str_|bytes_|string_|unicode_|datetime64|object_)"
    r"|copy_?reg _reconstructor|(builtins|__builtin__) (object|tuple|str|int|float|bool|bytes)"
)


class _Record(dict[Any, Any]):
    """Takes the place of any object, and keeps what it was made from."""

    kind = ""
    arguments: tuple[Any, ...] = ()

    def __new__(cls, *arguments: Any) -> _Record:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self["state"] = state


class _Unpickler(pickle._Unpickler):
    """An unpickler of schemas. It is the Python one, because the C one allocates whatever size a memo asks for."""

    def find_class(self, module: str, name: str) -> type[_Record]:
        if not _ADMITTED.fullmatch(f"{module} {name}"):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of a schema")
        return type(name, (_Record,), {"kind": name})

    dispatch = {code: load for code, load in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]}  # noqa: RUF012


def image_columns(common_metadata: bytes, where: object, option: str) -> list[str]:
    """List the columns with the image codec, or else those with an ndarray codec and two or three dimensions."""
    try:
        metadata = pq.read_metadata(pa.BufferReader(common_metadata)).metadata or {}
        data = metadata.get(b"dataset-toolkit.unischema.v1")
        if data is None:
            return []
        if len(data) > _MAX_PICKLE_BYTES:
            raise ValueError(f"it is past the limit of {_MAX_PICKLE_BYTES:,} bytes")
        fields = list(map(_field, _fields(_Unpickler(io.BytesIO(data), encoding="latin1").load())))
        coded = [name for name, _, codec in fields if codec == "CompressedImageCodec"]
        return coded or [name for name, rank, codec in fields if codec.endswith("NdarrayCodec") and rank in (2, 3)]
    except Exception as error:  # A damaged pickle raises many types.
        raise UsageError(
            f"Petastorm's schema in {where} is not read: {error}. Name the image column with {option} instead."
        ) from None


def _fields(schema: _Record) -> list[_Record]:
    fields = schema["state"]["_fields"]
    return list(dict(fields.arguments[0]).values() if fields.arguments else fields.values())


def _field(record: _Record) -> tuple[str, int, str]:
    """Give a field's name, its number of dimensions and its codec's name."""
    # A named tuple is pickled in three ways, by Python's protocol and by whether pyspark was imported.
    values = record.arguments if record.kind == "UnischemaField" else record.arguments[2]
    name, _, shape, codec = values[:4]
    if codec is None:
        return name, len(shape), ""
    if codec.kind == "_reconstructor":
        codec = codec.arguments[0]
    return name, len(shape), codec.kind
