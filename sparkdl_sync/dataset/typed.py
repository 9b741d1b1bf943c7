"""Describes a dataset whose columns keep their own types. A model's card repeats this, for scoring."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    import pyarrow as pa

# Among the encoding files of `finetune-text`, this describes the architecture.
TRANSFORMER = "transformer.json"

LABEL = "label"
WEIGHT = "weight"
# In scoring, this comes beside the features, and says why a row cannot be used.
PROBLEM = "_problem"

Kind = Literal["numbers", "sparse", "category", "time", "text", "image"]
StoredType = Literal["bool", "int64", "float32", "float64", "string", "binary"]
# How the features reach a model: by keyword, joined into one tensor, as `tabular` takes them, or the only one as it is.
Layout = Literal["named", "joined", "table", "single"]
# Of one row. Only the first length may vary, and is then None.
Shape = tuple[int | None, ...]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Feature(_Record):
    """One input of a model. Arrays are stored flat, whatever their shape."""

    name: str
    column: str  # in the user's table
    stored: str  # in the dataset
    kind: Kind
    type: StoredType
    shape: Shape = ()
    size: int | None = None  # the rows that an embedding of it needs
    file: str | None = None  # its vocabulary or its tokenizer, among the encoding files
    min_count: int | None = None
    packed: tuple[str, ...] | None = None  # the columns of single numbers that it holds, if it has many
    given_type: str | None = None  # Spark's name for the type of the user's column
    # For `tabular`: the quantiles of each of a row's numbers, at even steps from the least to the greatest.
    quantiles: tuple[tuple[float, ...], ...] | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The user's columns that it is read from."""
        return self.packed or (self.column,)

    @property
    def is_ragged(self) -> bool:
        """Whether rows differ in length."""
        return None in self.shape

    @property
    def width(self) -> int:
        """The number of values in a row or, if rows differ in length, in one of their steps."""
        return math.prod(length or 1 for length in self.shape)

    def read_from(self, columns: Sequence[str]) -> Feature:
        """Give the same feature from other columns."""
        return self.model_copy(update={"column": columns[0], "packed": self.packed and tuple(columns)})

    def fields(self) -> list[pa.Field]:
        """Give the columns in which the feature is stored."""
        import pyarrow as pa

        values = pa.type_for_alias(self.type)
        if self.kind == "sparse":
            return [
                pa.field(f"{self.stored}_indices", pa.list_(pa.int32())),
                pa.field(f"{self.stored}_values", pa.list_(values)),
            ]
        return [pa.field(self.stored, pa.list_(values) if self.shape else values)]


class Label(_Record):
    """What is predicted. A class is stored as its index, tags as a list of indices, and numbers as float64."""

    column: str
    kind: Literal["class", "tags", "numbers"]
    shape: tuple[int, ...] = ()
    separator: str | None = None  # between tags that come as one string
    has_names: bool = True  # or else the classes are numbers
    is_integer: bool = False  # by the column's type
    is_whole: bool = True  # by its values
    is_one_hot: bool = False
    range: tuple[float, float] = (0, 0)
    # A recipe's model predicts each number less its mean, over its deviation.
    means: tuple[float, ...] | None = None
    deviations: tuple[float, ...] | None = None

    @property
    def width(self) -> int:
        """The number of values in a row."""
        return math.prod(self.shape)

    @property
    def is_flags(self) -> bool:
        """Whether a row has several values, each 0 or 1."""
        return self.width > 1 and self.is_whole and self.is_within_0_and_1

    @property
    def is_within_0_and_1(self) -> bool:
        """Whether every value could be a probability."""
        return self.range[0] >= 0 and self.range[1] <= 1


class Typed(_Record):
    """All the columns of a dataset."""

    layout: Layout
    features: tuple[Feature, ...]
    label: Label | None = None  # A user's step needs none.
    weight: str | None = None  # the column of the rows' weights
    mean_weight: float = 1

    @property
    def is_one_image(self) -> bool:
        """Whether the model takes an image and nothing else, as the image recipes do."""
        return self.layout == "single" and self.features[0].kind == "image"

    @property
    def has_images(self) -> bool:
        """Whether any feature is an image."""
        return any(feature.kind == "image" for feature in self.features)

    @property
    def sizes(self) -> dict[str, int]:
        """The rows that each feature's embedding needs."""
        return {feature.name: feature.size for feature in self.features if feature.size is not None}

    @property
    def files(self) -> list[str]:
        """The names of the vocabularies and tokenizers."""
        return [feature.file for feature in self.features if feature.file]

    def arrow_schema(self) -> pa.Schema:
        """Give the schema of the dataset's files."""
        import pyarrow as pa

        fields = [field for feature in self.features for field in feature.fields()]
        if label := self.label:
            value = pa.float64() if label.kind == "numbers" else pa.int64()
            fields.append(pa.field(LABEL, pa.list_(value) if label.shape or label.kind == "tags" else value))
        if self.weight:
            fields.append(pa.field(WEIGHT, pa.float64()))
        return pa.schema(fields)
