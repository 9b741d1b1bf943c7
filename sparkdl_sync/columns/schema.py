"""The columns of a dataset or of a model: its features, its label and the weights of its rows."""

from __future__ import annotations

import keyword
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, Literal, Self

import pyarrow as pa

from sparkdl_sync.columns.arrays import Problems
from sparkdl_sync.columns.category import CategoryColumn
from sparkdl_sync.columns.classes import ClassColumn
from sparkdl_sync.columns.column import Cells, Column, Names
from sparkdl_sync.columns.encoder import Rows
from sparkdl_sync.columns.image import ImageColumn
from sparkdl_sync.columns.kinds import AnyColumn
from sparkdl_sync.columns.number_label import WeightColumn
from sparkdl_sync.record import Record

ID = "id"
LABEL = "label"
WEIGHT = "weight"
# How the features reach a model: by keyword, joined into one tensor, as ranks and categories, or the only one as it is.
Layout = Literal["named", "joined", "table", "single"]
# How many values of each of a user's columns are missing, unseen or cut.
Remarks = Counter[tuple[str, str]]


class Schema(Record):
    layout: Layout
    features: tuple[AnyColumn, ...]
    label: AnyColumn | None = None  # A user's step needs none.
    weight: WeightColumn | None = None
    has_ids: bool = False  # whether each row is stored with the path that it came from

    @classmethod
    def of_images(cls, classes: Sequence[str], image: Mapping[str, object] = {}, *, has_ids: bool = False) -> Self:
        """Describe images with one class each. `image` has any fields of their column."""
        are_numbered = list(classes) == list(map(str, range(len(classes))))
        label = ClassColumn(
            **names_of_label(LABEL),
            classes=tuple(classes),
            type="double" if are_numbered else "string",
            match="number" if are_numbered else "exact",
        )
        feature = ImageColumn.model_validate({**names_of("image", "image", 0), **image})
        return cls(layout="single", features=(feature,), label=label, has_ids=has_ids)

    @property
    def columns(self) -> list[Column]:
        return [column for column in (*self.features, self.label, self.weight) if column]

    @property
    def sources(self) -> list[str]:
        """The user's columns that are read."""
        return list(dict.fromkeys(source for column in self.columns for source in column.sources))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.label.classes if isinstance(self.label, ClassColumn) else ()

    @property
    def image(self) -> ImageColumn | None:
        """The first feature that is an image."""
        return next((feature for feature in self.features if isinstance(feature, ImageColumn)), None)

    def maps(self, size: tuple[int, int]) -> list[Column]:
        """Give the columns that may describe the pixels of an image, which the model gets at this size."""
        pixels = (size[0] * size[1],)
        return [each for each in self.columns if self.image and (each.is_map or each.shape[1:] or each.shape == pixels)]

    @property
    def is_one_image(self) -> bool:
        """Whether the model takes an image and nothing else, as the image recipes do."""
        return self.layout == "single" and self.image is not None

    @property
    def is_chat(self) -> bool:
        """Whether rows are prompts or conversations, for a language model."""
        return [feature.kind for feature in self.features] == ["chat"]

    @property
    def is_image_classes(self) -> bool:
        """Whether rows are images with one class each and no weight, as `prepare` writes them."""
        return self.is_one_image and type(self.label) is ClassColumn and self.weight is None

    @property
    def unit(self) -> str:
        """What the samples are called."""
        return "image" if self.is_one_image else "row"

    @property
    def sizes(self) -> dict[str, int]:
        """The rows that each feature's embedding needs."""
        return {feature.name: feature.size for feature in self.features if feature.size is not None}

    @property
    def files(self) -> list[str]:
        """The names of the vocabularies and tokenizers."""
        return [feature.file for feature in self.features if feature.file]

    def with_columns(self, columns: Sequence[Column]) -> Self:
        """Replace the `columns`, one for one."""
        remaining = iter(columns)
        features = tuple(islice(remaining, len(self.features)))
        label = self.label and next(remaining)
        return self.changed(features=features, label=label, weight=self.weight and next(remaining))

    def with_sources(self, sources: Sequence[str]) -> Self:
        """Read the features from other columns, if they are not known by their names."""
        if self.layout not in ("joined", "single"):
            return self
        if len(self.features) == 1:
            return self.changed(features=(self.features[0].with_sources(sources),))
        if len(sources) != sum(len(feature.sources) for feature in self.features):
            return self
        remaining = iter(sources)
        features = [feature.with_sources(list(islice(remaining, len(feature.sources)))) for feature in self.features]
        return self.changed(features=tuple(features))

    def vocabularies(self, files: Mapping[str, bytes]) -> dict[str, list[Any]]:
        """Give the values of each categorical feature, by index."""
        return {each.name: each.vocabulary(files) for each in self.features if isinstance(each, CategoryColumn)}

    def arrow_schema(self) -> pa.Schema:
        """Give the schema of a dataset's files."""
        ids = [pa.field(ID, pa.string(), nullable=False)] if self.has_ids else []
        return pa.schema(ids + [field for column in self.columns for field in column.fields()])

    def read(self, cells: Cells) -> tuple[Rows, Problems]:
        """Read a batch of a user's table as a dataset would store it. A row has its first column's problem."""
        rows: Rows = {}
        problems: Problems = {}
        for column in self.columns:
            values, own = column.read(cells)
            rows |= column.stored_rows(values)
            problems = own | problems
        return rows, problems

    def remarks(self, cells: Cells, files: Mapping[str, bytes]) -> Remarks:
        """Count the values of a batch that the model does not get as they are."""
        counts: Remarks = Counter()
        for feature in self.features:
            counts += Counter(feature.remarks(cells, files))
        return counts

    def cells_of(self, rows: Rows) -> dict[str, pa.Array]:
        """Give cells that are read as these stored rows."""
        return {source: cells for column in self.columns for source, cells in column.cells_of(rows).items()}

    def made_up(self, rows: int) -> dict[str, pa.Array]:
        """Give cells of the features on which a sound model should work."""
        by_feature = (feature.cells_of(feature.made_up(rows)) for feature in self.features)
        return {source: cells for own in by_feature for source, cells in own.items()}


def names_of(name: str, source: str, number: int) -> Names:
    """Name a feature. Petastorm makes named tuples of rows, which limits the names of stored columns."""
    is_taken = name in (LABEL, WEIGHT) or name.startswith(("_", "feature_")) or name.endswith(("_indices", "_values"))
    is_valid = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return Names(name=name, source=source, stored=name if is_valid and not is_taken else f"feature_{number}")


def names_of_label(source: str) -> Names:
    return Names(name=LABEL, source=source, stored=LABEL)
