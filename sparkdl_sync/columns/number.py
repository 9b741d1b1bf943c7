"""Numbers: single ones, or arrays of any depth."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays, ranks
from sparkdl_sync.columns.arrays import Problems
from sparkdl_sync.columns.column import Cells, Column, Inheritance, Names, Reading, Shape, explained
from sparkdl_sync.columns.encoder import Encoder, Loading, OnnxInput, Port, Rows
from sparkdl_sync.columns.number_text import NumberSpelling, read_numbers, whole_numbers
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.sequences import ArrayEncoder
from sparkdl_sync.columns.spelling import shown
from sparkdl_sync.columns.traits import Trait
from sparkdl_sync.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

NumberType = Literal["bool", "int64", "float32", "float64"]


class NumberColumn(Column):
    """A model gets them in their own type and shape, or else their ranks. Ranked numbers may be missing."""

    of_spelling = frozenset({"spelling"})

    kind: str = "number"
    type: NumberType = "float64"
    spelling: NumberSpelling = NumberSpelling()
    is_whole: bool = True  # in every row that it was decided from
    is_ranked: bool = False
    quantiles: tuple[tuple[float, ...], ...] | None = None  # of each position in a row, if it is ranked

    @classmethod
    def of(cls, names: Names, profile: Profile) -> Self:
        """Describe a column that a user has given as plain numbers."""
        source = names["source"]
        depth, element = arrays.nesting(profile.type)
        is_spelt = arrays.is_text(element) and not depth and (profile.are_numbers or profile.all_are(Trait.TRUTH))
        if not arrays.is_numeric(element) and not is_spelt:
            what = f"holds {shown(profile.words[0])}" if profile.words else f"has the type {profile.type}"
            what = "holds codes with leading zeros" if profile[Trait.PADDED] else what
            raise UsageError(
                f"The column {source} {what}, which is not numbers. In a dict of features, give it as "
                f"sds.Category({source!r}), sds.Text({source!r}, tokenizer=...) or sds.Image({source!r}); or mend it."
            )
        return cls(
            **names,
            type=cls.type_for(profile),
            shape=_shape_of(source, profile),
            spelling=profile.number_spelling(),
            is_whole=not profile.has_fractions,
        )

    @staticmethod
    def type_for(profile: Profile) -> NumberType:
        """Give the type that the numbers have, or that their spelling shows."""
        element = arrays.nesting(profile.type)[1]
        if pa.types.is_boolean(element) or profile.all_are(Trait.TRUTH):
            return "bool"
        if arrays.is_text(element):
            return "float32" if profile[Trait.DECIMALS] or profile.has_fractions else "int64"
        return "int64" if pa.types.is_integer(element) else "float32"

    def spelt_as(self, profiles: Mapping[str, Profile]) -> Self:
        """Check the rule for reading text against a table that is to be scored."""
        return self.changed(spelling=profiles[self.source].checked_numbers(self.spelling))

    def fields(self) -> list[pa.Field]:
        element = pa.type_for_alias(self.type)
        return [pa.field(self.stored, pa.list_(element) if self.shape else element)]

    def read(self, cells: Cells) -> Reading:
        given = cells[self.source]
        depth, element = arrays.nesting(given.type)
        holds_numbers = arrays.is_numeric(element) or arrays.is_text(element) or pa.types.is_null(element)
        wanted = "arrays of numbers" if self.shape else "numbers"
        self.require(holds_numbers and depth == len(self.shape), given.type, wanted)
        if not self.shape:
            return self._read_elements(given)
        if pa.types.is_null(given.type):
            given = pa.nulls(len(given), pa.list_(pa.float64()))
        return self._read_arrays(arrays.dense(given))

    def _read_elements(self, elements: pa.Array) -> Reading:
        numbers, reasons = read_numbers(elements, self.spelling)
        if self.type == "int64":
            values = whole_numbers(elements, numbers)
        else:
            with np.errstate(over="ignore"):
                narrowed = numbers.astype(np.float32) if self.type == "float32" else numbers
            values = pa.array(narrowed, mask=~np.isfinite(narrowed)).cast(self.type)
        fault = "is null, not finite or not whole" if self.type == "int64" else "is null or not finite"
        lacking = {} if self.is_ranked else arrays.problems_at(arrays.flags(values.is_null()), f"{self.source} {fault}")
        return Reading(values, lacking | explained(self.source, elements, reasons))

    def _read_arrays(self, given: pa.Array) -> Reading:
        is_null = arrays.flags(given.is_null())
        is_misfit = np.zeros(len(given), bool)
        owners = np.arange(len(given))
        level = given
        for wanted in self.shape[: arrays.nesting(given.type)[0]]:
            lengths = arrays.lengths_of(level)
            if wanted is not None:
                is_misfit[owners[lengths != wanted]] = True
            owners = np.repeat(owners, lengths)
            level = level.flatten()
        elements, of_elements = self._read_elements(level)
        spelt = " x ".join("any" if length is None else str(length) for length in self.shape)
        problems: Problems = {int(owners[element]): problem for element, problem in of_elements.items()}
        problems |= arrays.problems_at(is_misfit & ~is_null, f"{self.source} does not have the shape {spelt}")
        problems |= arrays.problems_at(is_null & (not self.is_ranked), f"{self.source} is null or not finite")
        return Reading(arrays.as_lists(elements, np.bincount(owners, minlength=len(given)), is_null), problems)

    def cells_of(self, rows: Rows) -> dict[str, pa.Array]:
        values = rows[self.stored]
        if len(self.shape) > 1:
            step = [length or 1 for length in self.shape[1:]]
            steps = arrays.lengths_of(values) // math.prod(step)
            inner = values.flatten()
            for length in reversed(step):
                inner = arrays.as_lists(inner, [length] * (len(inner) // length))
            values = arrays.as_lists(inner, steps)
        return {self.source: values}

    def matrix(self, values: pa.Array) -> NDArray[np.float64]:
        """Give stored values of one shape as rows x positions, with NaN for what is missing."""
        if not self.shape:
            return np.asarray(values.to_numpy(zero_copy_only=False), np.float64).reshape(-1, 1)
        matrix = np.full((len(values), self.width), np.nan)
        matrix[arrays.flags(values.is_valid())] = (
            values.flatten().to_numpy(zero_copy_only=False).reshape(-1, self.width)
        )
        return matrix

    @property
    def is_full_array(self) -> bool:
        return bool(self.shape) and not self.is_ragged and not self.is_ranked

    @property
    def has_remarks(self) -> bool:
        return self.is_ranked

    def remarks(self, cells: Cells, files: Mapping[str, bytes]) -> dict[tuple[str, str], int]:
        reading = self.read(cells)
        sound = reading.values.filter(pa.array(~np.isin(np.arange(len(reading.values)), list(reading.problems))))
        by_source = np.isnan(self.matrix(sound)).sum(0).reshape(len(self.sources), -1).sum(1)
        return {(source, "missing"): int(count) for source, count in zip(self.sources, by_source, strict=True)}

    def extremes(self, staged: pa.Array) -> dict[str, float]:
        elements = staged.flatten() if self.shape else staged
        return {"most": int(elements.to_numpy().max())} if self.type == "int64" and len(elements) else {}

    def sampled(self, staged: pa.Array) -> pa.Array | None:
        return staged if self.is_ranked else None

    def fitted(self, sample: pa.Array | None, extremes: Mapping[str, float]) -> Self:
        if sample is not None:
            return self.changed(quantiles=tuple(map(ranks.quantiles_of, self.matrix(sample).T)))
        return self.changed(size=int(extremes["most"]) + 1) if extremes else self

    @property
    def is_fitted(self) -> bool:
        return self.is_ranked

    def following(self, old: Self, inheritance: Inheritance) -> tuple[Self, dict[str, bytes]]:
        return (self.changed(quantiles=old.quantiles), {}) if self.is_ranked else super().following(old, inheritance)

    def encoder(self, loading: Loading) -> Encoder:
        return RankEncoder(self) if self.is_ranked else ArrayEncoder(self)

    def onnx_input(self, name: str, loading: Loading, example: Rows) -> OnnxInput:
        if not self.is_ranked:
            return ArrayEncoder(self).onnx_input(name, self.type)
        shape = [length or 1 for length in self.shape]
        encoder = self.encoder(loading)
        assert isinstance(encoder, RankEncoder)

        def feed(rows: Rows) -> list[NDArray[Any]]:
            return [self.matrix(rows[self.stored]).reshape(-1, *shape)]

        return OnnxInput([Port(name, "float64", ("rows", *shape))], feed, encoder.traced)


class RankEncoder(Encoder):
    """Gives rows x ranks, with NaN for a missing number."""

    def __init__(self, column: NumberColumn) -> None:
        self._column = column
        self._ranks = ranks.Ranks(column.quantiles or ())
        self.columns = (column.stored,)

    def ranked(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return self._ranks.of(values)

    def traced_ranks(self, values: Tensor) -> Tensor:
        return self._ranks.traced(values)

    def collate(self, rows: Rows) -> Tensor:
        import torch

        return torch.from_numpy(self.ranked(self._column.matrix(rows[self._column.stored])).astype(np.float32))

    def traced(self, values: Tensor) -> Tensor:
        values = values.reshape(-1, self._column.width)
        is_missing = (values - values).isnan()  # as it is for an infinity too
        return self.traced_ranks(values.masked_fill(is_missing, 0)).float().masked_fill(is_missing, np.nan)


def _shape_of(source: str, profile: Profile) -> Shape:
    if not all(profile.longest):
        raise UsageError(f"The column {source} holds no values: its arrays are empty or null. Leave it out.")
    if any(span and span[0] != span[1] for span in profile.lengths[1:]):
        raise UsageError(f"The inner arrays of the column {source} differ in length, and only the outer may. Pad them.")
    return profile.longest if profile.is_fixed else (None, *profile.longest[1:])
