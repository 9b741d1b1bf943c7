"""What the training process and the reading process send each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.images.decode import Pixels
from sparkdl_sync.schedule.order import MicroBatch

Decode = Callable[[MicroBatch, list[bytes]], Pixels]
# The question of which storage operation the reading process is waiting for.
AWAITED = "awaited"


@dataclass(frozen=True)
class Decoding:
    """How one column of a micro-batch becomes pixels. `decode` is pickled, and keeps nothing between calls."""

    column: str
    decode: Decode
    shape: tuple[int, ...]  # of a full micro-batch


@dataclass(frozen=True)
class Source:
    """One split to serve."""

    open_reader: Callable[[], SplitReader]
    decoding: Decoding
    budget: int  # the most stored bytes that may wait for a decoder
    storage_seconds: float | None  # how long a failing read is repeated


class Request(NamedTuple):
    """Asks for one micro-batch to be decoded into the ring."""

    batch: MicroBatch
    offset: int  # of the slot for its pixels, in the shared memory file
