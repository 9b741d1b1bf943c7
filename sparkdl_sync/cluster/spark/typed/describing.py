"""Works out the type and the shape of each feature that a user has named, and of the label."""

from __future__ import annotations

import keyword
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as f

from sparkdl_sync.cluster.spark.typed import columns
from sparkdl_sync.config.features import Category, Image, Source, Text, column_of
from sparkdl_sync.console import say
from sparkdl_sync.dataset.typed import LABEL, WEIGHT, Feature, Label, Shape, StoredType
from sparkdl_sync.errors import UsageError

# A recipe takes a label of whole numbers for classes if it has no more values than this.
MOST_NUMBERED_CLASSES = 20
# Vectors that are longer than this stay sparse if any row is, and shorter ones if every row is.
LONG_VECTOR = 4096


class Extent(NamedTuple):
    """The least and the greatest length of a column's arrays, at each level of their nesting."""

    least: list[int]
    most: list[int]
    is_sparse: bool

    @property
    def is_fixed(self) -> bool:
        """Whether every row has the same shape, and any values."""
        return self.least == self.most and min(self.most) > 0


def stored_name(name: str, number: int) -> str:
    """Name a feature's column in the dataset. Petastorm makes named tuples of rows, which limits their names."""
    is_taken = name in (LABEL, WEIGHT) or name.startswith(("_", "feature_")) or name.endswith(("_indices", "_values"))
    is_valid = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return name if is_valid and not is_taken else f"feature_{number}"


def extents(frames: Sequence[DataFrame], names: Sequence[str]) -> dict[str, Extent]:
    """Measure the columns of arrays and vectors among `names`, in one pass over each frame."""
    nested = [name for name in dict.fromkeys(names) if columns.nesting(columns.type_of(frames[0], name))[0]]
    if not nested:
        return {}
    measured = [frame.agg(*(_extent(frame, name) for name in nested)).collect()[0] for frame in frames]
    found = {}
    for name, *of_frames in zip(nested, *measured, strict=True):
        by_level = list(zip(*(zip(each["least"], each["most"], strict=True) for each in of_frames), strict=False))
        lengths = [[length for pair in level for length in pair if length is not None] or [0] for level in by_level]
        most = list(map(max, lengths))
        is_sparse = of_frames[0]["all sparse"] or (of_frames[0]["any sparse"] and most[0] > LONG_VECTOR)
        found[name] = Extent(list(map(min, lengths)), most, bool(is_sparse))
    return found


def _extent(frame: DataFrame, name: str) -> Column:
    is_sparse = f.lit(False)
    if columns.is_vector(columns.type_of(frame, name)):
        parts, length = columns.vector_parts(frame, name)
        lengths = [f.array(length)]
        is_sparse = f.when(parts.isNotNull(), parts["indices"].isNotNull())
    else:
        nested = columns.levels(frame, name)
        lengths = [f.array(_length(nested[0])), *(f.transform(level, _length) for level in nested[:-1])]
    return f.struct(
        f.array(*(f.min(f.array_min(level)) for level in lengths)).alias("least"),
        f.array(*(f.max(f.array_max(level)) for level in lengths)).alias("most"),
        f.min(is_sparse).alias("all sparse"),
        f.max(is_sparse).alias("any sparse"),
    )


def _length(array: Column) -> Column:
    """Spark 3 gives a null the size -1."""
    return f.when(array.isNotNull(), f.size(array))


def describe_features(frames: Sequence[DataFrame], sources: Mapping[str, Source]) -> list[Feature]:
    """Describe a dict of features. Their vocabularies and sizes are yet to be found."""
    measured = extents(frames, [source for source in sources.values() if isinstance(source, str)])
    features = []
    for number, (name, source) in enumerate(sources.items()):
        column = columns.find(frames[0], column_of(source))
        kind = columns.type_of(frames[0], column)
        common = {"name": name, "column": column, "stored": stored_name(name, number)}
        if isinstance(source, Category):
            features.append(category(kind, number, source.min_count, **common))
        elif isinstance(source, Text):
            features.append(_feature(kind="text", type="string", file=f"tokenizer-{number}.json", **common))
        elif isinstance(source, Image):
            features.append(_feature(kind="image", type="binary", **common))
        else:
            extent = measured.get(source)
            storage = "sparse" if extent and extent.is_sparse else "numbers"
            own_type = _number_type(column, kind)
            features.append(_feature(kind=storage, type=own_type, shape=_shape(column, extent), **common))
    return features


def category(kind: types.DataType, number: int, min_count: int, **names: str) -> Feature:
    """Describe the feature with this number as a category."""
    depth, element = columns.nesting(kind)
    return _feature(
        kind="category",
        type="int64" if isinstance(element, types.IntegralType) else "string",
        shape=(None,) if depth else (),
        file=f"vocabulary-{number}.parquet",
        min_count=min_count,
        **names,
    )


def _feature(**fields: object) -> Feature:
    return Feature.model_validate(fields)


def _number_type(name: str, kind: types.DataType) -> StoredType:
    _, element = columns.nesting(kind)
    if isinstance(element, types.BooleanType):
        return "bool"
    if isinstance(element, types.NumericType):
        return "int64" if isinstance(element, types.IntegralType) else "float32"
    raise UsageError(
        f"The column {name} has the type {kind.simpleString()}, which is not numbers. In a dict of features, "
        f"give it as sds.Category({name!r}), sds.Text({name!r}, tokenizer=...) or sds.Image({name!r}); or cast it."
    )


def _shape(name: str, extent: Extent | None) -> Shape:
    if extent is None:
        return ()
    if not all(extent.most):
        raise UsageError(f"The column {name} holds no values: its arrays are empty or null. Leave it out.")
    if extent.least[1:] != extent.most[1:]:
        raise UsageError(f"The inner arrays of the column {name} differ in length, and only the outer may. Pad them.")
    return (extent.most[0] if extent.is_fixed else None, *extent.most[1:])


def describe_label(frames: Sequence[DataFrame], name: str) -> Label:
    """Describe a label by its type. For a user's own model, the model's outputs decide what numbers mean."""
    name = columns.find(frames[0], name)
    kind = columns.type_of(frames[0], name)
    depth, element = columns.nesting(kind)
    if columns.is_text(element) and depth < 2:
        return Label(column=name, kind="tags" if depth else "class")
    if not isinstance(element, columns.NUMBERS):
        raise UsageError(f"The label {name} has the type {kind.simpleString()}. Cast it to numbers or to strings.")
    extent = extents(frames, [name]).get(name)
    if extent and not extent.is_fixed:
        raise UsageError(
            f"The label {name} has {extent.least[0]} to {extent.most[0]} values in a row. Pad it; or, if it lists a "
            "row's classes, cast it to array<string>."
        )
    is_integer = not isinstance(element, types.FractionalType)
    return Label(column=name, kind="numbers", shape=tuple(extent.most if extent else ()), is_integer=is_integer)


def describe_recipe_label(frames: Sequence[DataFrame], name: str, task: str) -> Label:
    """Describe a label for a recipe, which tells classes from a quantity by the values, unless `task` says."""
    label = describe_label(frames, name)
    if label.kind == "tags" or label.shape:
        return label
    frame = frames[0]
    value = columns.number(frame, name)
    text = columns.read_label(frame, Label(column=name, kind="class")).values[0]
    is_given = ~columns.is_missing(text)
    given, numbers, fractions, distinct = frame.agg(
        f.count(f.when(is_given, 1)),
        f.count(value),
        f.count(f.when(value != f.rint(value), 1)),
        f.approx_count_distinct(value, rsd=0.01),
    ).collect()[0]
    are_few = not fractions and distinct <= MOST_NUMBERED_CLASSES
    are_quantities = numbers > given / 2 and not are_few
    if task == "regression" or (task == "auto" and are_quantities):
        if numbers < given:
            example = frame.where(is_given & value.isNull()).agg(f.min(text)).collect()[0][0]
            raise UsageError(
                f"The label {label.column} holds '{example[:40]}', which is no number. "
                "Mend such values, or set data.task=classification."
            )
        return Label(column=label.column, kind="numbers")
    if task == "auto" and numbers == given and distinct > 2:
        say(f"The label {label.column} has few whole values, taken for classes. If not, set data.task=regression.")
    return Label(column=label.column, kind="class", has_names=label.kind == "class")
