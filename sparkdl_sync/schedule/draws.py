"""Random numbers as a pure function of (seed, purpose, epoch, index).

Any worker can compute any draw, in any order. The generator is SplitMix64, written out here because
numpy does not promise the same stream across versions, and a stored run must resume unchanged.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def stream_seed(*parts: object) -> int:
    """Hash the parts into a seed of 64 bits."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def transform_seed(seed: int, epoch: int, micro_batch: int) -> int:
    """Give the seed of a micro-batch's transforms. It has 32 bits, because some generators take no more."""
    return stream_seed(seed, "transform", epoch, micro_batch) % 2**32


def splitmix(state: ArrayLike, index: ArrayLike) -> NDArray[np.uint64]:
    """Give output number `index`, from 0, of the generator that starts at `state`."""
    x = np.asarray(state, np.uint64) + (np.atleast_1d(index).astype(np.uint64) + np.uint64(1)) * _GAMMA
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def shuffled(stream: int, items: NDArray[np.int64]) -> NDArray[np.int64]:
    """Put distinct integers in a random order. Their keys are distinct too, so no sort can differ on ties."""
    return items[np.argsort(splitmix(stream, items))]


def uniform(stream: int, items: NDArray[np.int64], count: int) -> NDArray[np.float64]:
    """Draw `count` numbers in [0, 1) for each item."""
    bits = splitmix(splitmix(stream, items)[:, None], np.arange(count))
    return (bits >> np.uint64(11)) * 2.0**-53


def shuffled_names(names: Iterable[str], *stream: object) -> NDArray[np.intp]:
    """Give the indices that put names in a random order, which does not depend on the order they came in."""
    return np.argsort(np.fromiter((stream_seed(*stream, name) for name in names), np.uint64), kind="stable")
