"""Ids or names, or lists of them, which a model gets as indices in a vocabulary."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays, number_text
from sparkdl_sync.columns.arrays import Problems
from sparkdl_sync.columns.column import Cells, Column, Inheritance, Names, Reading, explained
from sparkdl_sync.columns.declared import Declared, require_count
from sparkdl_sync.columns.encoder import Encoder, Loading, OnnxInput, Rows
from sparkdl_sync.columns.nominal import NominalColumn
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.sequences import ArrayEncoder
from sparkdl_sync.columns.spelling import NULL_WORDS
from sparkdl_sync.columns.traits import Trait

_FEW_COUNTRIES = 3
_ANSWERS = [("false", "true"), ("no", "yes"), ("n", "y"), ("0", "1")]


@dataclass(frozen=True)
class Category(Declared):
    """A column of ids or names, or of lists of them. The model gets their indices in a vocabulary.

    Index 0 is for null, and for values that the training split has fewer than `min_count` times.
    """

    needs_profile = True

    min_count: int = 1

    def __post_init__(self) -> None:
        require_count("min_count", self.min_count)

    def described(self, names: Names, number: int, profile: Profile) -> Column:
        depth, element = arrays.nesting(profile.type)
        match = NominalColumn.match_for(profile)
        are_ids = pa.types.is_integer(element) or (match == "number" and not profile.is_declared)
        # Among countries NA is Namibia, and among regions North America.
        has_namibia = profile.all_are(Trait.TWO_CAPITALS) and profile.variety.distinct >= _FEW_COUNTRIES
        return CategoryColumn(
            **names,
            shape=(None,) if depth else (),
            file=f"vocabulary-{number}.parquet",
            min_count=self.min_count,
            type="int64" if are_ids and max(-profile.least, profile.most) <= 2.0**63 else "string",
            match=match,
            null_words=tuple(word for word in NULL_WORDS if not (has_namibia and word == "NA")),
            has_zeros=match != "number" and bool(profile[Trait.PADDED] or profile[Trait.LAST_ZERO]),
        )


class CategoryColumn(NominalColumn):
    """A dataset keeps the values as they were written. The value in row i of the vocabulary has the index i + 1."""

    of_spelling = NominalColumn.of_spelling | {"has_zeros"}

    kind: str = "category"
    type: Literal["int64", "string"] = "string"
    has_zeros: bool = False  # that a number would lose, as 01234 and 250.00 have

    def fields(self) -> list[pa.Field]:
        element = pa.type_for_alias(self.type)
        return [pa.field(self.stored, pa.list_(element) if self.shape else element)]

    def read(self, cells: Cells) -> Reading:
        given = cells[self.source]
        depth, element = arrays.nesting(given.type)
        fits = depth == len(self.shape) and arrays.is_scalar(element) and not arrays.is_vector(given.type)
        self.require(fits, given.type, "lists of ids" if self.shape else "ids or names")
        if not self.shape:
            return self._read_elements(given)
        lists = given if depth else pa.nulls(len(given), pa.list_(pa.string()))
        lengths = arrays.lengths_of(lists)
        elements, problems = self._read_elements(lists.flatten())
        owners = arrays.owners_of(lengths)
        return Reading(arrays.as_lists(elements, lengths), {int(owners[at]): why for at, why in problems.items()})

    def _read_elements(self, cells: pa.Array) -> Reading:
        reasons: Problems = {}
        if arrays.is_numeric(cells.type) and self.has_zeros:
            reason = "has lost any zeros that such a code has (read the column as strings)"
            reasons = arrays.problems_at(arrays.flags(self.names(cells).is_valid()), reason)
        elif pa.types.is_floating(cells.type):
            is_rounded = np.abs(cells.to_numpy(zero_copy_only=False)) > number_text.EXACT_IN_FLOAT64
            reasons = arrays.problems_at(is_rounded, "has lost its last digits as a float (give the ids as strings)")
        if self.type == "string":
            values = self.names(cells)
        else:
            numeric = cells if arrays.is_numeric(cells.type) else self.names(cells)
            # What is not a whole number is an id that training has not seen.
            numbers, _ = number_text.read_numbers(numeric, number_text.NumberSpelling(has_groups=True))
            values = number_text.whole_numbers(numeric, numbers)
        return Reading(values, explained(self.source, cells, reasons))

    def remarks(self, cells: Cells, files: Mapping[str, bytes]) -> dict[tuple[str, str], int]:
        reading = self.read(cells)
        given = cells[self.source]
        missing = self.names(given.flatten() if arrays.is_list(given.type) else given).null_count
        indices = _encoder(self, files[str(self.file)]).converted(
            reading.values.flatten() if self.shape else reading.values
        )
        return {(self.source, "missing"): missing, (self.source, "unseen"): max(0, int((indices == 0).sum()) - missing)}

    def with_vocabulary(self, names: Sequence[str]) -> tuple[Self, dict[str, bytes]]:
        values = sorted(map(int, names)) if self.type == "int64" else self.in_order(names, self.key)
        return self._holding(pa.array(values, self.type))

    @property
    def is_fitted(self) -> bool:
        return True

    def following(self, old: Self, inheritance: Inheritance) -> tuple[Self, dict[str, bytes]]:
        """Every value keeps its index. New ones come after or, for want of room, replace some that have gone."""
        match = self.match if old.match == "exact" else old.match
        column = self.changed(type=self.type if self.type == old.type else "string", match=match)
        values = _values_in(inheritance.old_files[str(old.file)]).cast(column.type)
        today = _values_in(inheritance.files[str(self.file)]).cast(column.type)
        known = len(values)
        # A further value can end the matching of other spellings, as `maybe` does that of `true` with `yes`.
        while not (indices := _CategoryEncoder(column, values).converted(today)).all():
            values = pa.concat_arrays([values, today.filter(pa.array(indices == 0))])
        room = _room(inheritance.tables, least=max(known, len(today)) + 1, wanted=len(values) + 1) - 1
        gone = np.setdiff1d(np.arange(known), indices - 1)[: len(values) - room]
        order = np.arange(len(values) - len(gone))
        order[gone] = np.arange(len(order), len(values))
        return column._holding(values.take(order))

    keeping_indices = following

    def _holding(self, values: pa.Array) -> tuple[Self, dict[str, bytes]]:
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({"value": values}), sink, use_dictionary=False)
        return self.changed(size=len(values) + 1), {str(self.file): sink.getvalue().to_pybytes()}

    def vocabulary(self, files: Mapping[str, bytes]) -> list[Any]:
        """List the values by index. Index 0 is for the unseen and null, and holds None."""
        return [None, *_values_in(files[str(self.file)]).to_pylist()]

    def encoder(self, loading: Loading) -> Encoder:
        return _encoder(self, loading.files[str(self.file)])

    def onnx_input(self, name: str, loading: Loading, example: Rows) -> OnnxInput:
        encoder = _encoder(self, loading.files[str(self.file)])
        _, *values = self.vocabulary(loading.files)
        indices = {}
        if self.type == "string" and self.match in (
            "loose",
            "truth",
        ):  # A graph cannot fold case, so it knows the usual forms.
            forms = (str.title, str.capitalize, str.upper, str.lower)
            indices = {form(value): index for form in forms for index, value in enumerate(values, 1)}
        indices |= {value: index for index, value in enumerate(values, 1)}
        unseen = "\0" if self.type == "string" else np.iinfo(np.int64).min
        by_index = np.array([unseen, *values], object if self.type == "string" else np.int64)
        (port, *masks), _, trace = encoder.onnx_input(name, self.type)

        def feed(rows: Rows) -> list[NDArray[Any]]:
            looked_up, *mask = encoder.shaped(rows)
            return [by_index[looked_up], *mask]

        return OnnxInput([port._replace(indices=indices), *masks], feed, trace)


class _CategoryEncoder(ArrayEncoder):
    """Gives 0 for a value that is null or not in the vocabulary."""

    def __init__(self, column: CategoryColumn, vocabulary: pa.Array) -> None:
        import pandas as pd  # Slow to import.

        super().__init__(column)
        self._key = column.key
        self._index = pd.Index(vocabulary.to_numpy(zero_copy_only=False))
        self._index.get_indexer(self._index[:1])  # This builds its hash table, before threads share it.
        self._is_text = column.type == "string"

    @functools.cached_property
    def _by_key(self) -> dict[str, int]:
        by_key = {self._key(value): index for index, value in enumerate(self._index, 1)}
        return _other_spellings(by_key) | by_key

    def converted(self, values: pa.Array) -> NDArray[np.int64]:
        values = values.cast(pa.string()) if self._is_text else values  # An earlier model may have had other ids too.
        given = values.drop_null().to_numpy(zero_copy_only=False)
        found = self._index.get_indexer(given) + 1
        for other in np.flatnonzero(found == 0).tolist() if self._is_text else ():
            found[other] = self._by_key.get(self._key(given[other]), 0)
        indices = np.zeros(len(values), np.int64)
        indices[arrays.flags(values.is_valid()) if values.null_count else slice(None)] = found
        return indices


def _room(tables: Collection[int], least: int, wanted: int) -> int:
    """Give the rows that a vocabulary may fill. It is not known which table is whose, so the tightest counts."""
    return wanted if wanted in tables else min([wanted, *(rows for rows in tables if rows >= least)])


def _other_spellings(by_key: Mapping[str, int]) -> dict[str, int]:
    """Give the index of spellings that can mean only one value: an answer in other words, or a code without zeros."""
    for no, yes in _ANSWERS:
        if by_key.keys() == {no, yes}:
            return {word: by_key[own] for pair in _ANSWERS for word, own in zip(pair, (no, yes), strict=True)}
    codes = [key for key in by_key if key.isascii() and key.isdigit()]
    have_one_length = len(set(map(len, codes))) == 1
    return {code.lstrip("0") or "0": by_key[code] for code in codes} if have_one_length else {}


@functools.lru_cache(maxsize=256)
def _encoder(column: CategoryColumn, file: bytes) -> _CategoryEncoder:
    return _CategoryEncoder(column, _values_in(file))


def _values_in(file: bytes) -> pa.Array:
    return pq.ParquetFile(pa.BufferReader(file)).read(use_threads=False)["value"].combine_chunks()
