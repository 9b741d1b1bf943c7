"""Spark ML's sparse vectors, which stay sparse in a dataset and in a batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.column import Cells, Column, Reading
from sparkdl_sync.columns.encoder import Encoder, Loading, OnnxInput, Port, Rows

if TYPE_CHECKING:
    from torch import Tensor

# A model may make the vectors dense. In scoring they then take at most so many values.
_VALUES_AT_ONCE = 2**23


class SparseColumn(Column):
    kind: str = "sparse"

    def fields(self) -> list[pa.Field]:
        return [
            pa.field(f"{self.stored}_indices", pa.list_(pa.int32())),
            pa.field(f"{self.stored}_values", pa.list_(pa.float32())),
        ]

    def read(self, cells: Cells) -> Reading:
        given = cells[self.source]
        depth, element = arrays.nesting(given.type)
        self.require(depth == 1 and arrays.is_numeric(element), given.type, "vectors")
        vectors = given if arrays.is_vector(given.type) else _as_vectors(given.cast(pa.list_(pa.float64())))
        rows, places, numbers = arrays.vector_entries(vectors)
        with np.errstate(over="ignore"):
            narrowed = numbers.astype(np.float32)
        is_bad = arrays.flags(given.is_null())
        is_bad[rows[~np.isfinite(narrowed)]] = True
        problems = arrays.problems_at(
            arrays.lengths_of(vectors) != self.width, f"{self.source} is not {self.width:,} long"
        )
        problems |= arrays.problems_at(is_bad, f"{self.source} is null or not finite")
        kept = narrowed != 0
        counts = np.bincount(rows[kept], minlength=len(given))
        parts = [arrays.as_lists(pa.array(part[kept]), counts) for part in (places.astype(np.int32), narrowed)]
        return Reading(pa.StructArray.from_arrays(parts, ["indices", "values"]), problems)

    def stored_rows(self, values: pa.Array) -> Rows:
        return {field.name: part for field, part in zip(self.fields(), values.flatten(), strict=True)}

    def cells_of(self, rows: Rows) -> dict[str, pa.Array]:
        indices, values = (rows[field.name] for field in self.fields())
        kinds = pa.repeat(pa.scalar(0, pa.int8()), len(values))
        sizes = pa.repeat(pa.scalar(self.width, pa.int32()), len(values))
        parts = [kinds, sizes, indices.cast(pa.list_(pa.int32())), values.cast(pa.list_(pa.float64()))]
        return {self.source: pa.StructArray.from_arrays(parts, fields=list(arrays.VECTOR))}

    def made_up(self, rows: int) -> Rows:
        return {field.name: pa.array([[1]] * rows, field.type) for field in self.fields()}

    def row_bytes(self, staged: pa.Array) -> NDArray[np.int64]:
        return 16 * arrays.lengths_of(staged.field("values")) + 8

    def encoder(self, loading: Loading) -> Encoder:
        return _SparseEncoder(self)

    def onnx_input(self, name: str, loading: Loading, example: Rows) -> OnnxInput:
        """A vector comes dense, because ONNX has no sparse inputs."""
        encoder = _SparseEncoder(self)

        def feed(rows: Rows) -> list[NDArray[Any]]:
            return [encoder.finish(encoder.collate(rows), training=False).to_dense().numpy()]

        return OnnxInput([Port(name, "float32", ("rows", self.width))], feed, lambda values: values)


class _SparseEncoder(Encoder):
    """Gives a sparse COO tensor of rows x length."""

    def __init__(self, column: SparseColumn) -> None:
        self._width = column.width
        self.columns = [field.name for field in column.fields()]
        self.rows_at_once = min(self.rows_at_once, max(1, _VALUES_AT_ONCE // column.width))

    def collate(self, rows: Rows) -> tuple[Tensor, Tensor, int]:
        import torch

        indices, values = (rows[name] for name in self.columns)
        places = np.stack([arrays.owners_of(arrays.lengths_of(indices)), indices.flatten().to_numpy()])
        return torch.tensor(places, dtype=torch.int64), torch.tensor(values.flatten().to_numpy()), len(indices)

    def finish(self, inputs: tuple[Tensor, Tensor, int], *, training: bool) -> Tensor:
        import torch

        places, values, rows = inputs
        return torch.sparse_coo_tensor(places, values, (rows, self._width), check_invariants=False).coalesce()


def _as_vectors(lists: pa.Array) -> pa.Array:
    nulls = [pa.nulls(len(lists), field.type) for field in list(arrays.VECTOR)[:-1]]
    return pa.StructArray.from_arrays([*nulls, lists], fields=list(arrays.VECTOR))
