"""Looks into Arrow's types and arrays, whichever program made them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

# Why each row cannot be used, by its number in a batch.
Problems = dict[int, str]
VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
# These go by name, because pyarrow 14 has no view types.
_BINARY_TYPES = ("binary", "large_binary", "binary_view")
_TEXT_TYPES = ("string", "large_string", "string_view")


class UnreadableCellError(ValueError):
    """A cell holds no value of its column's kind. The message follows the words "holds 'abc', which"."""


def is_text(kind: pa.DataType) -> bool:
    return str(kind) in _TEXT_TYPES


def is_binary(kind: pa.DataType) -> bool:
    return str(kind) in _BINARY_TYPES or bool(pa.types.is_fixed_size_binary(kind))


def is_numeric(kind: pa.DataType) -> bool:
    """Tell whether a type holds numbers or booleans."""
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(test(kind) for test in tests)


def is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_vector(kind: pa.DataType) -> bool:
    """Recognise the struct in which Spark ML keeps a vector."""
    return bool(pa.types.is_struct(kind)) and [field.name for field in kind] == [field.name for field in VECTOR]


def is_scalar(kind: pa.DataType) -> bool:
    """Tell whether a type holds one number, time or text, or nothing but nulls."""
    return is_numeric(kind) or is_time(kind) or is_text(kind) or bool(pa.types.is_null(kind))


def nesting(kind: pa.DataType) -> tuple[int, pa.DataType]:
    """Give how deep a type's lists are nested, and the type of what they hold."""
    if is_vector(kind):
        return 1, pa.float64()
    if not is_list(kind):
        return 0, kind
    depth, element = nesting(kind.value_type)
    return depth + 1, element


def flags(values: pa.Array) -> NDArray[np.bool_]:
    """Give booleans for numpy. A null is false."""
    return np.asarray(values.fill_null(False).to_numpy(zero_copy_only=False), bool)


def lengths_of(values: pa.Array) -> NDArray[np.int64]:
    """Give the length of each list or vector, and 0 for a null."""
    if not is_vector(values.type):
        return np.asarray(pc.list_value_length(values).fill_null(0), np.int64)
    _, size, _, numbers = values.flatten()
    return np.asarray(pc.coalesce(size, pc.list_value_length(numbers)).fill_null(0), np.int64)


def owners_of(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Give the number of the list that each element is in, for lists of these lengths."""
    return np.repeat(np.arange(len(lengths)), lengths)


def positions_of(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Give each element's position within its list."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def as_lists(elements: pa.Array, lengths: ArrayLike, is_null: NDArray[np.bool_] | None = None) -> pa.Array:
    """Cut elements into lists of these lengths."""
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32))
    return pa.ListArray.from_arrays(offsets, elements, mask=None if is_null is None else pa.array(is_null))


def vector_entries(vectors: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
    """Give the row, the index and the value of each number that some vectors store."""
    _, _, indices, values = vectors.flatten()
    counts = lengths_of(values)
    places = positions_of(counts)
    places[np.repeat(flags(indices.is_valid()), counts)] = indices.flatten().to_numpy()
    return owners_of(counts), places, np.asarray(values.flatten().to_numpy(zero_copy_only=False), np.float64)


def dense(values: pa.Array) -> pa.Array:
    """Give vectors as lists, and any other values as they are."""
    if not is_vector(values.type):
        return values
    lengths = lengths_of(values)
    rows, places, numbers = vector_entries(values)
    filled = np.zeros(lengths.sum())
    filled[(np.cumsum(lengths) - lengths)[rows] + places] = numbers
    return as_lists(pa.array(filled), lengths, flags(values.is_null()))


def read_distinct(texts: pa.Array, read: Callable[[str], Any], kind: pa.DataType) -> tuple[pa.Array, Problems]:
    """Read each distinct text once. One for which `read` raises UnreadableCellError becomes null, with that reason."""
    encoded = texts.dictionary_encode()
    values = []
    reasons = {}
    for number, text in enumerate(encoded.dictionary.to_pylist()):
        try:
            values.append(read(text))
        except UnreadableCellError as error:
            values.append(None)
            reasons[number] = str(error)
    which = np.asarray(encoded.indices.fill_null(-1))
    problems = {row: reasons[which[row]] for row in np.flatnonzero(np.isin(which, list(reasons))).tolist()}
    return pa.array(values, kind).take(encoded.indices), problems


def problems_at(is_bad: NDArray[np.bool_], problem: str) -> Problems:
    """Give the same problem to each of the flagged rows."""
    return dict.fromkeys(np.flatnonzero(is_bad).tolist(), problem)
