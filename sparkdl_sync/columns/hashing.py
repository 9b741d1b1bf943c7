"""Hashes values alike on every machine and in every release, because a row's split and place follow from its hash."""

from __future__ import annotations

import hashlib

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.schedule.draws import splitmix

Hashes = NDArray[np.uint64]
_NULL = np.uint64(0x6E756C6C)


def of_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def hashes_of(values: pa.Array) -> Hashes:
    """Hash each value. A number has the same hash whatever its width."""
    kind = values.type
    if pa.types.is_struct(kind):
        return combined([hashes_of(field) for field in values.flatten()])
    if arrays.is_list(kind):
        bits = _of_lists(values)
    elif arrays.is_text(kind):
        encoded = values.fill_null("").dictionary_encode()
        distinct = [of_bytes(text.encode()) for text in encoded.dictionary.to_pylist()]
        bits = np.array(distinct, np.uint64)[encoded.indices.to_numpy()]
    else:
        wide = pa.float64() if pa.types.is_floating(kind) else pa.int64()
        bits = values.cast(wide).fill_null(0).to_numpy().view(np.uint64)
    return np.where(arrays.flags(values.is_null()), _NULL, splitmix(bits, 0))


def combined(columns: list[Hashes]) -> Hashes:
    """Hash each row of some columns' hashes. The order of the columns counts."""
    total = np.zeros(len(columns[0]), np.uint64)
    for hashes in columns:
        total = splitmix(total ^ hashes, 0)
    return total


def _of_lists(lists: pa.Array) -> Hashes:
    lengths = arrays.lengths_of(lists)
    placed = splitmix(hashes_of(lists.flatten()), arrays.positions_of(lengths))
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(placed, dtype=np.uint64)])
    ends = np.cumsum(lengths)
    return np.asarray(sums[ends] - sums[ends - lengths])
