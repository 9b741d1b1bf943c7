"""What the training process and the reading process send each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sparkdl_sync.columns.encoder import Decoding
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.schedule.order import MicroBatch

# The question of which storage operation the reading process is waiting for.
AWAITED = "awaited"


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
