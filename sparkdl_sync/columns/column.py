"""One kind of value in a table, with the rule by which its cells are read."""

from __future__ import annotations

import abc
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays, hashing
from sparkdl_sync.columns.arrays import Problems
from sparkdl_sync.columns.encoder import Encoder, Loading, OnnxInput, Rows
from sparkdl_sync.columns.spelling import shown
from sparkdl_sync.errors import UsageError
from sparkdl_sync.record import Record

# Of one row. Only the first length may vary, and is then None.
Shape = tuple[int | None, ...]
# A user's columns, by name.
Cells = Mapping[str, pa.Array]
KINDS: dict[str, type[Column]] = {}


class Names(TypedDict):
    """What a column is called by the model, in the user's table and in a dataset."""

    name: str
    source: str
    stored: str


class Reading(NamedTuple):
    """What was read from some cells. A row that has a problem has some value of the right type."""

    values: pa.Array
    problems: Problems


class Inheritance(NamedTuple):
    """What a column needs to follow that of an earlier model."""

    old_files: Mapping[str, bytes]
    files: Mapping[str, bytes]
    tables: Collection[int] = ()  # the rows of each of the model's embeddings, if it is already made


class Column(Record, abc.ABC):
    """A column's rule. It is decided once, from all the rows, and stored with the dataset and with the model."""

    # The fields that say only how cells are written. Tables that differ in nothing else are the same data.
    of_spelling: ClassVar[frozenset[str]] = frozenset()
    # Whether a cell may name a file, so that a small table can still be much work.
    reads_files: ClassVar[bool] = False
    # Whether it has a class for each pixel of an image. It is then stored as a grey PNG of 16 bits.
    is_map: ClassVar[bool] = False

    kind: str
    name: str
    source: str
    stored: str
    shape: Shape = ()
    size: int | None = None  # the rows that an embedding of it needs
    file: str | None = None  # its vocabulary or its tokenizer, among the encoding files
    given_type: str | None = None  # Arrow's name for the type that the user's column had

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if isinstance(kind := cls.model_fields["kind"].default, str):
            KINDS[kind] = cls

    @property
    def sources(self) -> tuple[str, ...]:
        """The user's columns that it is read from."""
        return (self.source,)

    @property
    def is_ragged(self) -> bool:
        """Whether rows differ in length."""
        return None in self.shape

    @property
    def is_full_array(self) -> bool:
        """Whether it is stored as a list of `width` values in every row."""
        return False

    @property
    def width(self) -> int:
        """The number of values in a row or, if rows differ in length, in one of their steps."""
        return math.prod(length or 1 for length in self.shape)

    @property
    def ignored(self) -> int | None:
        """The value of a label that the default loss and the metrics leave out."""
        return None

    def beside(self, features: Sequence[Column]) -> Self:
        """Complete a rule that depends on the features of its schema."""
        return self

    def for_classes(self, classes: int) -> Self:
        """Give a map's rule for a model with so many classes, or refuse the values that it has beyond them."""
        return self

    def with_sources(self, sources: Sequence[str]) -> Self:
        """Give the same rule for other columns."""
        return self.changed(source=sources[0])

    def identity(self) -> dict[str, Any]:
        """Give what a dataset's fingerprint knows of the rule."""
        described = self.model_dump(mode="json", exclude={"stored", "given_type", *self.of_spelling}, exclude_none=True)
        return described | {"name": self.name.casefold(), "source": [name.casefold() for name in self.sources]}

    # Reading a user's cells

    @abc.abstractmethod
    def read(self, cells: Cells) -> Reading:
        """Read a batch, which may be empty. A type that can never be read raises UsageError."""

    @abc.abstractmethod
    def fields(self) -> list[pa.Field]:
        """Give the columns in which it is stored. Arrays are stored flat, whatever their shape."""

    def stored_rows(self, values: pa.Array) -> Rows:
        """Give what was read in the form in which it is stored."""
        return {self.stored: values}

    def cells_of(self, rows: Rows) -> dict[str, pa.Array]:
        """Give cells that are read as these stored rows."""
        return {self.source: rows[self.stored]}

    def made_up(self, rows: int) -> Rows:
        """Give stored rows on which a sound model should work."""
        (field,) = self.fields()
        bits = pa.array(np.random.default_rng(0).integers(2, size=rows * self.width))
        values = bits.cast(arrays.nesting(field.type)[1])
        return {self.stored: arrays.as_lists(values, [self.width] * rows) if self.shape else values}

    @property
    def has_remarks(self) -> bool:
        """Whether a value that can be read may still not reach the model as it is."""
        return self.file is not None

    def remarks(self, cells: Cells, files: Mapping[str, bytes]) -> dict[tuple[str, str], int]:
        """Count, by a source and a word such as "missing", the values that the model does not get as they are."""
        return {}

    # Writing a dataset

    def staged(self, cells: Cells) -> Reading:
        """Read a batch in the form in which it travels to its file."""
        return self.read(cells)

    def unstaged(self, values: pa.Array) -> Rows:
        """Give the stored rows of what has travelled."""
        return self.stored_rows(values)

    def hashes(self, staged: pa.Array) -> hashing.Hashes:
        """Hash each value. Spellings that mean the same have the same hash."""
        return hashing.hashes_of(staged)

    def row_bytes(self, staged: pa.Array) -> NDArray[np.int64]:
        """Estimate each row's size from its meaning alone, so that files end at the same rows by every route."""
        if arrays.is_list(staged.type):
            return 8 * arrays.lengths_of(staged) + 4
        return np.full(len(staged), 8)

    def extremes(self, staged: pa.Array) -> dict[str, float]:
        """Give numbers whose greatest values, over all the rows, `fitted` needs."""
        return {}

    def sampled(self, staged: pa.Array) -> pa.Array | None:
        """Give what `fitted` needs of a sample of the training rows."""
        return None

    def fitted(self, sample: pa.Array | None, extremes: Mapping[str, float]) -> Self:
        """Add the column's statistics."""
        return self

    def keeping_indices(self, old: Any, inheritance: Inheritance) -> tuple[Self, dict[str, bytes]]:
        """Give a fitted rule in which each value of an earlier version keeps its number, and any file that it needs."""
        return (self.changed(size=max(self.size or 0, old.size)) if old.size else self), {}

    # Starting from an earlier model

    @property
    def is_fitted(self) -> bool:
        """Whether the numbers that stand for a value depend on the rows that were trained on."""
        return False

    def following(self, old: Any, inheritance: Inheritance) -> tuple[Self, dict[str, bytes]]:
        """Give a rule that encodes values as an earlier column of this kind did, and any file that it needs."""
        return self.changed(size=self.size and max(self.size, old.size or 0)), {}

    # Feeding a model

    def encoder(self, loading: Loading) -> Encoder:
        """Give what turns its stored rows into tensors."""
        raise UsageError(f"The column {self.source} holds {self.kind}, which cannot be a feature.")

    def onnx_input(self, name: str, loading: Loading, example: Rows) -> OnnxInput:
        """Say how it enters an ONNX graph, as an input of this name."""
        raise UsageError(f"ONNX has no input for the column {self.source}. Export the model as mlflow.")

    def require(self, fits: bool, kind: pa.DataType, wanted: str, source: str | None = None) -> None:
        """Refuse a type of cells."""
        if not fits and not pa.types.is_null(kind):
            raise UsageError(
                f"The column {source or self.source} has the type {kind}, and must hold {wanted}. Cast it."
            )


def explained(source: str, cells: pa.Array, reasons: Problems) -> Problems:
    """Put the column and the cell before each reason why a cell cannot be read."""
    return {row: f"{source} holds {shown(str(cells[row].as_py()))}, which {why}" for row, why in reasons.items()}


def text_bytes(values: pa.Array) -> NDArray[np.int64]:
    """Give the length of each text or each string of bytes."""
    return np.asarray(pc.binary_length(values).fill_null(0), np.int64)
