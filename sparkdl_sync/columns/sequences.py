"""Columns whose rows are single values, arrays of one shape, or sequences that are padded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.encoder import Encoder, OnnxInput, Padded, Port, Rows

if TYPE_CHECKING:
    from torch import Tensor

_VALUES_AT_ONCE = 2**23


class ArrayEncoder(Encoder):
    """Gives a tensor in the column's own shape."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self.columns = (column.stored,)
        self.rows_at_once = min(self.rows_at_once, max(1, _VALUES_AT_ONCE // column.width))

    def converted(self, values: pa.Array) -> NDArray[Any]:
        """Give the stored elements as those of the tensor."""
        return np.array(values.to_numpy(zero_copy_only=False))

    def shaped(self, rows: Rows) -> list[NDArray[Any]]:
        """Give the values, and after them the mask if rows differ in length."""
        column = self._column
        stored = rows[column.stored]
        values = self.converted(stored.flatten() if column.shape else stored)
        step = [length or 1 for length in column.shape[1:]]
        if not column.is_ragged:
            return [values.reshape(len(stored), -1, *step) if column.shape else values]
        lengths = arrays.lengths_of(stored) // column.width
        # Layers such as LSTM refuse a batch that has no steps.
        mask = np.arange(max(lengths.max(), 1)) < lengths[:, None]
        padded = np.zeros((*mask.shape, *step), values.dtype)
        padded[mask] = values.reshape(-1, *step)
        return [padded, mask]

    def collate(self, rows: Rows) -> Tensor | Padded:
        import torch

        values, *mask = map(torch.from_numpy, self.shaped(rows))
        return Padded(values, *mask) if mask else values

    def lengths(self, rows: Rows) -> list[NDArray[np.int64]]:
        return [arrays.lengths_of(rows[self._column.stored])] if self._column.is_ragged else []

    def onnx_input(self, name: str, dtype: str) -> OnnxInput:
        """Take the tensor as it is. Rows that differ in length come padded, with a mask."""
        shape = ("rows", *(f"{name}_steps" if length is None else length for length in self._column.shape))
        masks = [Port(f"{name}_mask", "bool", shape[:2])] if self._column.is_ragged else []
        return OnnxInput([Port(name, dtype, shape), *masks], self.shaped, _with_zeros_as_padding)


def _with_zeros_as_padding(values: Tensor, mask: Tensor | None = None) -> Tensor | Padded:
    if mask is None:
        return values
    is_real = mask[(..., *[None] * (values.ndim - 2))]
    return Padded(values & is_real if values.dtype == mask.dtype else values * is_real, mask)
