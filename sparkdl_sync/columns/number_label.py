"""Labels that are numbers, and the weights of rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Self

import numpy as np
import pyarrow as pa

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.classes import unknown_classes
from sparkdl_sync.columns.column import Cells, Inheritance, Reading
from sparkdl_sync.columns.encoder import Encoder, Loading, PlainEncoder, Rows
from sparkdl_sync.columns.number import NumberColumn, NumberType
from sparkdl_sync.errors import UsageError


class NumberLabel(NumberColumn):
    """It is stored as float64. For a user's own model, the model's outputs decide what the numbers mean."""

    of_spelling = NumberColumn.of_spelling | {"own_type"}

    kind: str = "number label"
    own_type: NumberType = "float32"  # in which a user's step gets it
    is_one_hot: bool = False
    range: tuple[float, float] = (0, 0)
    # If it is scaled, a model predicts each number less its mean, over its deviation.
    is_scaled: bool = False
    means: tuple[float, ...] | None = None
    deviations: tuple[float, ...] | None = None
    class_numbers: tuple[int, ...] | None = None  # the values that it may have, where a model takes it for a class

    @property
    def is_flags(self) -> bool:
        """Whether a row has several values, each 0 or 1."""
        return self.width > 1 and self.is_whole and self.is_within_0_and_1

    @property
    def is_within_0_and_1(self) -> bool:
        """Whether every value could be a probability."""
        return self.range[0] >= 0 and self.range[1] <= 1

    def stored_rows(self, values: pa.Array) -> Rows:
        if self.class_numbers and len(unknown := np.setdiff1d(self.matrix(values), self.class_numbers)):
            raise unknown_classes(self.source, [f"{value:g}" for value in unknown])
        return super().stored_rows(values)

    def extremes(self, staged: pa.Array) -> dict[str, float]:
        values = self.matrix(staged)
        is_one_hot = bool(((values != 0).sum(1) == 1).all())
        return {"-least": -values.min(), "most": values.max(), "not one-hot": not is_one_hot}

    def sampled(self, staged: pa.Array) -> pa.Array | None:
        return staged if self.is_scaled else None

    def fitted(self, sample: pa.Array | None, extremes: Mapping[str, float]) -> Self:
        label = self.changed(range=(0 - float(extremes["-least"]), float(extremes["most"])))
        if label.is_flags or sample is None:
            return label.changed(is_one_hot=label.is_flags and not extremes["not one-hot"])
        # In order, the values add up to the same in whichever order they came.
        values = np.sort(self.matrix(sample), 0)
        # The deviation of a constant would be its rounding.
        deviations = np.where(np.ptp(values, 0) > 0, values.std(0), 1)
        return label.changed(means=tuple(values.mean(0).tolist()), deviations=tuple(deviations.tolist()))

    @property
    def is_fitted(self) -> bool:
        return self.means is not None

    def following(self, old: Self, inheritance: Inheritance) -> tuple[Self, dict[str, bytes]]:
        is_alike = self.is_fitted and old.width == self.width and not old.is_flags
        return self.changed(means=old.means, deviations=old.deviations) if is_alike else self, {}

    def encoder(self, loading: Loading) -> Encoder:
        """Whole numbers, and those that will be scaled, keep all their digits until it is known how they are used."""
        kind = np.float32 if self.own_type == "float32" and not self.means else np.float64
        shape = [length or 1 for length in self.shape]
        return PlainEncoder(self.stored, lambda values: self.matrix(values).astype(kind).reshape(len(values), *shape))


class WeightColumn(NumberColumn):
    kind: str = "weight"
    mean: float = 1

    def read(self, cells: Cells) -> Reading:
        values, problems = super().read(cells)
        is_bad = ~(values.to_numpy(zero_copy_only=False) >= 0)
        return Reading(values, problems | arrays.problems_at(is_bad, f"{self.source} is null, negative or not finite"))

    def sampled(self, staged: pa.Array) -> pa.Array | None:
        return staged

    def fitted(self, sample: pa.Array | None, extremes: Mapping[str, float]) -> Self:
        weights = np.sort(self.matrix(sample), 0)
        if not weights.any():
            raise UsageError(f"The column {self.source} is 0 in every training row, so there is nothing to learn.")
        return self.changed(mean=float(weights.mean()))

    def encoder(self, loading: Loading) -> Encoder:
        return PlainEncoder(self.stored, lambda weights: (weights.to_numpy() / self.mean).astype(np.float32))
