"""Several columns of numbers, end to end in one array. A batch then costs the same work however many there are."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.arrays import Problems
from sparkdl_sync.columns.column import Cells, Reading
from sparkdl_sync.columns.encoder import Loading, OnnxInput, Port, Rows
from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.number_text import NumberSpelling
from sparkdl_sync.columns.profile import Profile

if TYPE_CHECKING:
    from torch import Tensor

# Up to so many single numbers are an input of an ONNX graph each.
MOST_SEPARATE = 100


class PackedColumn(NumberColumn):
    of_spelling = frozenset({"spelling", "spellings", "members"})

    kind: str = "packed"
    members: tuple[str, ...]
    widths: tuple[int, ...] | None = None  # If they are not known, only their sum is checked.
    spellings: dict[str, NumberSpelling] = {}  # noqa: RUF012

    @classmethod
    def joining(cls, columns: Sequence[NumberColumn]) -> Self:
        """Pack columns of one type, each a single number or a flat array of one length."""
        first = columns[0]
        return cls(
            **first.model_dump(include={"name", "source", "stored", "type", "is_ranked"}),
            shape=(sum(column.width for column in columns),),
            members=tuple(column.source for column in columns),
            widths=tuple(column.width for column in columns),
            spellings={column.source: column.spelling for column in columns if column.spelling != NumberSpelling()},
            is_whole=all(column.is_whole for column in columns),
        )

    @property
    def sources(self) -> tuple[str, ...]:
        return self.members

    def with_sources(self, sources: Sequence[str]) -> Self:
        return self.changed(source=sources[0], members=tuple(sources), widths=None)

    def spelt_as(self, profiles: Mapping[str, Profile]) -> Self:
        rules = {source: self.spellings.get(source, self.spelling) for source in self.members if source in profiles}
        checked = {source: profiles[source].checked_numbers(own) for source, own in rules.items()}
        return self.changed(spellings=self.spellings | checked)

    def read(self, cells: Cells) -> Reading:
        def likeness(member: tuple[str, int | None]) -> object:
            source, width = member
            kind = cells[source].type
            return (kind, self.spellings.get(source)) if width in (1, None) and arrays.is_scalar(kind) else source

        blocks = []
        problems: Problems = {}
        members = zip(self.members, self.widths or [None] * len(self.members), strict=True)
        for _, alike in itertools.groupby(members, likeness):
            block, own = self._block(list(alike), cells)
            blocks.append(block)
            problems = own | problems
        matrix = np.concatenate(blocks, 1)
        rows, width = matrix.shape
        if width != self.width:
            problem = f"{', '.join(self.members[:5])} hold {width} numbers, and the model takes {self.width}"
            problems = dict.fromkeys(range(rows), problem) | problems
        return Reading(arrays.as_lists(pa.array(matrix.ravel(), from_pandas=True), np.full(rows, width)), problems)

    def _block(self, members: list[tuple[str, int | None]], cells: Cells) -> tuple[NDArray[Any], Problems]:
        """Read members that are alike as one long column. If a cell is faulty, each is read alone, to name it."""
        source, width = members[0]
        member = self._member(source, cells[source], width)
        values, problems = member.read({source: pa.concat_arrays([cells[own] for own, _ in members])})
        if problems and len(members) > 1:
            blocks, by_member = zip(*(self._block([own], cells) for own in members), strict=True)
            return np.concatenate(blocks, 1), dict(ChainMap(*by_member))
        is_sound = ~np.isin(np.arange(len(values)), list(problems))
        block = np.full((len(values), member.width), np.nan, self.type)
        block[is_sound] = member.matrix(values.filter(pa.array(is_sound)) if problems else values)
        return np.concatenate(np.split(block, len(members)), 1), problems

    def _member(self, source: str, given: pa.Array, width: int | None) -> NumberColumn:
        is_array = arrays.nesting(given.type)[0] > 0
        if is_array and width is None:
            width = max(1, int(np.bincount(arrays.lengths_of(given), minlength=1).argmax()))
        shape = (width,) if is_array or (width or 1) > 1 else ()
        spelling = self.spellings.get(source, self.spelling)
        fields: dict[str, Any] = {"type": self.type, "is_ranked": self.is_ranked, "spelling": spelling}
        return NumberColumn.model_construct(name=source, source=source, stored=source, shape=shape, **fields)

    def cells_of(self, rows: Rows) -> dict[str, pa.Array]:
        cuts = np.cumsum(self.widths)[:-1] if self.widths else len(self.members)
        cells = {}
        for source, block in zip(self.members, np.array_split(self.matrix(rows[self.stored]), cuts, 1), strict=True):
            values = pa.array(block.ravel(), from_pandas=True)
            cells[source] = values if block.shape[1] == 1 else arrays.as_lists(values, [block.shape[1]] * len(block))
        return cells

    def onnx_input(self, name: str, loading: Loading, example: Rows) -> OnnxInput:
        if len(self.members) != self.width:
            return super().onnx_input("features" if len(self.members) > 1 else name, loading, example)
        if self.width > MOST_SEPARATE:
            return super().onnx_input(f"{name}_to_{self.members[-1]}", loading, example)
        whole = super().onnx_input(name, loading, example)

        def feed(rows: Rows) -> list[NDArray[Any]]:
            return list(np.ascontiguousarray(whole.feed(rows)[0].T))

        def trace(*numbers: Tensor) -> Any:
            import torch

            return whole.trace(torch.stack(numbers, 1))

        return OnnxInput([Port(source, self.type, ("rows",)) for source in self.members], feed, trace)
