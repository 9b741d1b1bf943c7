"""Where a number lies among its column's quantiles, from 0 to 1. That is how `tabular` sees numbers and times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.float64]
BINS = 128
# A gap that takes this much of a bin would leave the bin's other values with nearly one rank.
_WIDE_GAP = 0.9


def quantiles_of(sample: Floats) -> tuple[float, ...]:
    """Choose the values between which ranks rise evenly. However common a value is, it fills at most one bin."""
    values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    if len(values) <= BINS + 1:
        return tuple(values.tolist()) or (0.0,)
    filled = np.cumsum(np.minimum(counts, _rows_in_a_bin(counts)))
    edges = np.unique([0, *np.searchsorted(filled, filled[-1] * np.arange(1, BINS) / BINS), len(values) - 1])
    gaps = np.diff(values)
    widths = np.repeat(np.diff(values[edges]), np.diff(edges))
    wide = np.flatnonzero(gaps > _WIDE_GAP * widths)
    return tuple(values[np.unique([*edges, *wide, *wide + 1])].tolist())


def _rows_in_a_bin(counts: NDArray[np.int64]) -> float:
    """Share the rows among the bins, once each value that would overfill a bin has taken one."""
    descending = np.sort(counts)[::-1][:BINS]
    rest = counts.sum() - np.cumsum(descending) + descending
    return float((rest / (BINS - np.arange(BINS))).min())


class Ranks:
    """Ranks rows of numbers, each position by its own quantiles. A missing number is NaN."""

    def __init__(self, quantiles: Sequence[Sequence[float]]) -> None:
        self._scales = list(map(_scale, quantiles))

    def of(self, values: Floats) -> Floats:
        ranks = np.stack([np.interp(own, *scale) for own, scale in zip(values.T, self._scales, strict=True)], 1)
        return np.where(np.isnan(values), np.nan, ranks)

    def traced(self, values: Tensor) -> Tensor:
        """Do the same in tensors, which have no interpolation: add up a ramp between each two quantiles."""
        ramps = np.zeros((3, len(self._scales), max(1, *(len(knots) - 1 for knots, _ in self._scales))))
        ramps[1] = 1
        for number, (knots, ranks) in enumerate(self._scales):
            ramps[:, number, : len(knots) - 1] = [knots[:-1], np.diff(knots), np.diff(ranks)]
        starts, widths, rises = (values.new_tensor(each.tolist()) for each in ramps)
        first = values.new_tensor([float(ranks[0]) for _, ranks in self._scales])
        return first + (((values.unsqueeze(2) - starts) / widths).clamp(0, 1) * rises).sum(2)


def _scale(quantiles: Sequence[float]) -> tuple[Floats, Floats]:
    """Give the distinct quantiles and their ranks. One that is repeated has the mean of its ranks."""
    values, which = np.unique(quantiles, return_inverse=True)
    even = np.linspace(0, 1, len(quantiles)) if len(quantiles) > 1 else [0.5]
    return values, np.bincount(which, even) / np.bincount(which)
