"""The rule by which a table's rows were held out. It is stored, so that rows which come later follow it too."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from sparkdl_sync.columns.hashing import Hashes
from sparkdl_sync.columns.kinds import AnyColumn
from sparkdl_sync.record import Record
from sparkdl_sync.schedule.draws import splitmix, stream_seed


class Groups(Record):
    """Says of a group's key whether it validates. A few groups were counted out, and any other is drawn."""

    fraction: float
    seed: int
    counted: tuple[int, ...] = ()
    held_out: tuple[int, ...] = ()  # of those

    def __call__(self, keys: Hashes) -> NDArray[np.bool_]:
        is_drawn = splitmix(keys ^ np.uint64(stream_seed(self.seed, "groups")), 0) / 2.0**64 < self.fraction
        is_counted = np.isin(keys, np.array(self.counted, np.uint64))
        return np.where(is_counted, np.isin(keys, np.array(self.held_out, np.uint64)), is_drawn)


class Holdout(Record):
    """`by` is what a user asked for, or "found id" where the rows showed a column that must stay together."""

    by: Literal["time", "group", "val_data", "found id"]
    column: AnyColumn | None = None  # of the time or the group
    fraction: float | None = None  # as it was asked for
    first_time: float | None = None  # that validates
    groups: Groups | None = None
