"""The inputs of an ONNX graph. Each takes a raw column, and does in tensors what the encoder does in numpy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sparkdl_sync.dataset import vocabulary
from sparkdl_sync.dataset.typed import Feature
from sparkdl_sync.tasks.tables.features import SECONDS_IN_A_DAY, Padded, Texts, rank_scale

# In the calendar's arithmetic, years begin on 1 March, and the days are counted from that of the year 0.
_DAYS_BEFORE_1970 = 719_468
_DAYS_IN_400_YEARS = 146_097


class Port(NamedTuple):
    """One input of the graph. A dimension that is given by name may have any length."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    vocabulary: Sequence[Any] | None = None  # If given, the graph turns the values into their indices first.


class Input(nn.Module):
    """Its `forward` takes a tensor for each of its `ports`, and gives one feature as the model takes it."""

    ports: Sequence[Port]

    def feed(self, cells: Sequence[Any]) -> list[NDArray[Any]]:
        """Give what a user would feed to the ports, for the stored cells of some rows."""
        raise NotImplementedError


class Numbers(Input):
    """Numbers or categories, of any shape. Rows that differ in length come padded, with a mask."""

    def __init__(self, name: str, feature: Feature, file: bytes | None = None) -> None:
        super().__init__()
        self._feature = feature
        shape = ("rows", *(f"{name}_steps" if length is None else length for length in feature.shape))
        self.ports = [Port(name, feature.type, shape, vocabulary.loads(file).to_pylist() if file else None)]
        if feature.is_ragged:
            self.ports.append(Port(f"{name}_mask", "bool", shape[:2]))

    def feed(self, cells: Sequence[Any]) -> list[NDArray[Any]]:
        feature = self._feature
        dtype = object if feature.type == "string" else feature.type
        # A null category is any value that the vocabulary lacks.
        null = {"string": "\0", "int64": np.iinfo(np.int64).min}.get(feature.type, np.nan)
        if not feature.shape:
            return [np.array([null if cell is None else cell for cell in cells], dtype)]
        step = [length or 1 for length in feature.shape[1:]]
        lists = [[null] * feature.width if cell is None else cell for cell in cells]
        rows = [np.array([null if x is None else x for x in cell], dtype).reshape(-1, *step) for cell in lists]
        lengths = np.array(list(map(len, rows)))
        mask = np.arange(max(lengths.max(), 1)) < lengths[:, None]
        padded = np.full((*mask.shape, *step), "" if feature.type == "string" else 0, dtype)
        padded[mask] = np.concatenate(rows)
        return [padded, mask] if feature.is_ragged else [padded]

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Any:
        if not self._feature.shape:
            return values
        if mask is None:
            return Padded(values, torch.ones(values.shape[:2], dtype=torch.bool))
        is_real = mask[(..., *[None] * (values.ndim - 2))]
        return Padded(values & is_real if values.dtype == torch.bool else values * is_real, mask)


class SparseVectors(Input):
    """A sparse vector comes dense, because ONNX has no sparse inputs."""

    def __init__(self, name: str, feature: Feature) -> None:
        super().__init__()
        self._width = feature.width
        self.ports = [Port(name, "float32", ("rows", feature.width))]

    def feed(self, cells: Sequence[Any]) -> list[NDArray[Any]]:
        dense = np.zeros((len(cells), self._width), np.float32)
        for row, (indices, values) in zip(dense, cells, strict=True):
            row[indices] = values
        return [dense]

    def forward(self, values: Tensor) -> Tensor:
        return values


class Ranks(Numbers):
    """For `tabular`: where each number lies among its quantiles. A time is given in seconds since 1970."""

    def __init__(self, name: str, feature: Feature) -> None:
        super().__init__(name, feature)
        scales = [rank_scale(quantiles) for quantiles in feature.quantiles or ()]
        # Each number's rank is its first, and a ramp between each two of its distinct quantiles.
        ramps = np.zeros((3, len(scales), max(1, *(len(values) - 1 for values, _ in scales))))
        ramps[1] = 1
        for number, (values, ranks) in enumerate(scales):
            ramps[:, number, : len(values) - 1] = [values[:-1], np.diff(values), np.diff(ranks)]
        self.starts, self.widths, self.rises = (nn.Buffer(torch.tensor(each)) for each in ramps)
        self.first = nn.Buffer(torch.tensor(np.array([ranks[0] for _, ranks in scales])))

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        values = values.reshape(-1, self._feature.width)
        is_missing = (values - values).isnan()  # as it is for an infinity too
        values = values.masked_fill(is_missing, 0)
        filled = ((values.unsqueeze(2) - self.starts) / self.widths).clamp(0, 1)
        ranks = self.first + (filled * self.rises).sum(2)
        if self._feature.kind == "time":
            ranks = torch.cat([ranks, *_calendar(values)], 1)
        return ranks.float().masked_fill(is_missing, torch.nan)


def _calendar(seconds: Tensor) -> list[Tensor]:
    """Give the month, the day of the month, the day of the week and the time of day, each from 0 to 1."""

    def whole(number: Tensor, divisor: int) -> Tensor:
        return (number / divisor).floor()

    def rest(number: Tensor, divisor: int) -> Tensor:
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
        rest(days + 3, 7) / 6,
        rest(seconds, SECONDS_IN_A_DAY) / SECONDS_IN_A_DAY,
    ]


class Tokens(Input):
    """A text comes as its tokens, because ONNX Runtime has no tokenizer of its own."""

    def __init__(self, prefix: str, feature: Feature, file: bytes) -> None:
        super().__init__()
        self._texts = Texts(feature, file)
        shape = ("rows", f"{prefix}tokens")
        self.ports = [Port(f"{prefix}{name}", "int64", shape) for name in ("input_ids", "attention_mask")]

    def feed(self, cells: Sequence[Any]) -> list[NDArray[Any]]:
        return [tensor.numpy() for tensor in self._texts.join([[cell] for cell in cells]).values()]

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        return {"input_ids": input_ids, "attention_mask": attention_mask}
