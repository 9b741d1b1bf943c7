"""Dates and times. They are stored as seconds since 1970, and a model gets their ranks and their calendar."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.column import Cells, Reading, explained
from sparkdl_sync.columns.encoder import Encoder, Loading, Rows
from sparkdl_sync.columns.number import NumberColumn, RankEncoder
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.time_text import SECONDS_IN_A_DAY, TimeSpelling, read_seconds

if TYPE_CHECKING:
    from torch import Tensor

Numbers = TypeVar("Numbers", NDArray[np.float64], "Tensor")
# A time gives itself, its month, its day of the month, its day of the week and its hour.
NUMBERS_OF_A_TIME = 5
# In the calendar's arithmetic, years begin on 1 March, and the days are counted from that of the year 0.
_DAYS_BEFORE_1970 = 719_468
_DAYS_IN_400_YEARS = 146_097


class TimeColumn(NumberColumn):
    of_spelling = frozenset({"spelling", "dates"})

    kind: str = "time"
    is_ranked: bool = True
    dates: TimeSpelling = TimeSpelling()

    def spelt_as(self, profiles: Mapping[str, Profile]) -> Self:
        return self.changed(dates=profiles[self.source].checked_dates(self.dates))

    def read(self, cells: Cells) -> Reading:
        given = cells[self.source]
        self.require(arrays.is_scalar(given.type), given.type, "dates")
        seconds, reasons = read_seconds(given, self.dates)
        return Reading(pa.array(seconds, from_pandas=True), explained(self.source, given, reasons))

    def cells_of(self, rows: Rows) -> dict[str, pa.Array]:
        microseconds = pa.array(np.rint(self.matrix(rows[self.stored])[:, 0] * 1e6), from_pandas=True)
        return {self.source: microseconds.cast(pa.int64(), safe=False).cast(pa.timestamp("us", "UTC"))}

    def encoder(self, loading: Loading) -> Encoder:
        return _TimeEncoder(self)


class _TimeEncoder(RankEncoder):
    def ranked(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.concatenate([super().ranked(values), *_calendar(values, np.floor)], 1)

    def traced_ranks(self, values: Tensor) -> Tensor:
        import torch

        return torch.cat([super().traced_ranks(values), *_calendar(values, torch.floor)], 1)


def _calendar(seconds: Numbers, floor: Any) -> list[Numbers]:
    """Give the month, the day of the month, the day of the week and the time of day, each from 0 to 1."""

    def whole(number: Any, divisor: int) -> Any:
        return floor(number / divisor)

    def rest(number: Any, divisor: int) -> Any:
        return number - whole(number, divisor) * divisor

    days = whole(seconds, SECONDS_IN_A_DAY)
    day_of_era = rest(days + _DAYS_BEFORE_1970, _DAYS_IN_400_YEARS)
    leap_days = whole(day_of_era, 1460) - whole(day_of_era, 36_524) + whole(day_of_era, _DAYS_IN_400_YEARS - 1)
    year = whole(day_of_era - leap_days, 365)
    day_of_year = day_of_era - (365 * year + whole(year, 4) - whole(year, 100))
    month_from_march = whole(5 * day_of_year + 2, 153)
    return [
        rest(month_from_march + 2, 12) / 11,
        (day_of_year - whole(153 * month_from_march + 2, 5)) / 30,
        rest(days + 3, 7) / 6,  # 1970 began on a Thursday, and Monday is 0.
        rest(seconds, SECONDS_IN_A_DAY) / SECONDS_IN_A_DAY,
    ]
