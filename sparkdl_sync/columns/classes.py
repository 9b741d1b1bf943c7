"""Labels that are names: one class for each row, or any number of tags."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.column import Cells, Inheritance, Reading
from sparkdl_sync.columns.encoder import Encoder, Loading, PlainEncoder, Rows
from sparkdl_sync.columns.nominal import NominalColumn
from sparkdl_sync.console import some
from sparkdl_sync.errors import UsageError

ClassType = Literal["string", "double", "boolean"]
MAX_CLASSES = 200_000


class ClassColumn(NominalColumn):
    """It is stored as its index among `classes`. A prediction has the `type` that the label had."""

    kind: str = "class"
    classes: tuple[str, ...] = ()
    type: ClassType = "string"

    def fields(self) -> list[pa.Field]:
        return [pa.field(self.stored, pa.int64(), nullable=False)]

    def read(self, cells: Cells) -> Reading:
        given = cells[self.source]
        self.require(arrays.is_scalar(given.type), given.type, "classes")
        names = self.names(given)
        return Reading(names, arrays.problems_at(arrays.flags(names.is_null()), f"{self.source} is null"))

    def with_vocabulary(self, names: Sequence[str]) -> tuple[Self, dict[str, bytes]]:
        if len(names) > MAX_CLASSES:
            raise UsageError(f"The label {self.source} has over {MAX_CLASSES:,} classes. Is it the right column?")
        spelt = names if self.type == "string" else list(map(self.key, names))
        return self.changed(classes=tuple(self.in_order(spelt, self.key if self.match == "truth" else None))), {}

    def keeping_indices(self, old: Self, inheritance: Inheritance) -> tuple[Self, dict[str, bytes]]:
        known = set(map(self.key, old.classes))
        return self.changed(classes=(*old.classes, *(name for name in self.classes if self.key(name) not in known))), {}

    def indices(self, names: pa.Array) -> pa.Array:
        """Give each name's index. It raises for one that is none of the classes."""
        classes = pa.array(self.classes, pa.string())
        found = pc.coalesce(pc.index_in(names, classes), pc.index_in(self.keys(names), self.keys(classes)))
        if found.null_count:
            raise unknown_classes(self.source, sorted(names.filter(found.is_null()).unique().to_pylist()))
        return found.cast(pa.int64())

    def stored_rows(self, values: pa.Array) -> Rows:
        return {self.stored: self.indices(values)}

    def cells_of(self, rows: Rows) -> dict[str, pa.Array]:
        return {self.source: pa.array(self.classes, pa.string()).take(rows[self.stored])}

    def encoder(self, loading: Loading) -> Encoder:
        return PlainEncoder(self.stored, np.array(loading.label_map).take if loading.label_map else np.array)


class TagsColumn(ClassColumn):
    """It is stored as a list of indices. A null has no tags if they come as one text, and is otherwise no label."""

    of_spelling = ClassColumn.of_spelling | {"separator"}

    kind: str = "tags"
    separator: str | None = None  # between tags that come as one text

    def fields(self) -> list[pa.Field]:
        return [pa.field(self.stored, pa.list_(pa.int64()))]

    def read(self, cells: Cells) -> Reading:
        given = cells[self.source]
        if self.separator and arrays.is_scalar(given.type):
            given = pc.split_pattern(self.names(given).fill_null(""), self.separator)
        self.require(arrays.nesting(given.type)[0] == 1, given.type, "lists of names")
        lists = given if arrays.is_list(given.type) else given.cast(pa.list_(pa.string()))
        names = self.names(lists.flatten())
        tags = pa.table({"row": arrays.owners_of(arrays.lengths_of(lists)), "key": self.keys(names), "name": names})
        once = tags.drop_null().group_by(["row", "key"]).aggregate([("name", "min")])
        ordered = once.sort_by([("row", "ascending"), ("key", "ascending")])
        counts = np.bincount(ordered["row"].to_numpy(), minlength=len(lists))
        problems = arrays.problems_at(arrays.flags(lists.is_null()), f"{self.source} is null")
        return Reading(arrays.as_lists(ordered["name_min"].combine_chunks(), counts), problems)

    def stored_rows(self, values: pa.Array) -> Rows:
        return {self.stored: arrays.as_lists(self.indices(values.flatten()), arrays.lengths_of(values))}

    def cells_of(self, rows: Rows) -> dict[str, pa.Array]:
        tags = rows[self.stored]
        names = pa.array(self.classes, pa.string()).take(tags.flatten())
        return {self.source: arrays.as_lists(names, arrays.lengths_of(tags))}

    def encoder(self, loading: Loading) -> Encoder:
        return PlainEncoder(self.stored, functools.partial(self._flags, loading.label_map))

    def _flags(self, label_map: Sequence[int], tags: pa.Array) -> NDArray[np.float32]:
        flags = np.zeros((len(tags), len(self.classes)), np.float32)
        indices = tags.flatten().to_numpy()
        flags[arrays.owners_of(arrays.lengths_of(tags)), np.take(label_map, indices) if label_map else indices] = 1
        return flags


def unknown_classes(source: str, names: Sequence[str]) -> UsageError:
    """Give the error for rows that a model cannot be measured on."""
    return UsageError(
        f"The label {source} has classes that the model was not trained on: {some(names)}. Leave their rows out."
    )
