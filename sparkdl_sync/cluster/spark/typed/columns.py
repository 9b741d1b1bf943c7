"""Reads a user's columns in the form in which they are stored. Training, evaluation and scoring all use these."""

from __future__ import annotations

import re
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as f

from sparkdl_sync.cluster.spark.tables import column, quoted
from sparkdl_sync.dataset.typed import Feature, Label, Shape
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.csv_values import MISSING
from sparkdl_sync.sources.image_columns import require_column

NUMBERS = (types.NumericType, types.BooleanType)
TIMES = (types.DateType, types.TimestampType, types.TimestampNTZType)
_SQL_TYPES = {"bool": "boolean", "int64": "long", "float32": "float", "float64": "double"}
_SECONDS_IN_A_DAY = 86_400
_INDEXED: weakref.WeakKeyDictionary[DataFrame, dict[str, list[types.StructField]]] = weakref.WeakKeyDictionary()


class Reading(NamedTuple):
    """How something is read from a row."""

    values: list[Column]  # one for each stored column
    problem: Column  # why the row cannot be used, or null


def find(frame: DataFrame, name: str) -> str:
    """Give the frame's own spelling of a column's name. Case does not matter, as it does not to Spark."""
    alike = [field.name for field in _fields(frame).get(name.casefold(), ())]
    if alike.count(name) > 1:
        raise UsageError(f"The table has two columns called {name}. Rename or drop one.")
    return alike[0] if len(alike) == 1 else require_column(name, frame.columns, "The table")


def type_of(frame: DataFrame, name: str) -> types.DataType:
    """Give a column's type."""
    own = find(frame, name)
    return next(field.dataType for field in _fields(frame)[own.casefold()] if field.name == own)


def _fields(frame: DataFrame) -> dict[str, list[types.StructField]]:
    """Index a frame's columns by their folded names. Spark's own look-up goes through all of them."""
    if frame not in _INDEXED:
        index = defaultdict(list)
        for field in frame.schema:
            index[field.name.casefold()].append(field)
        _INDEXED[frame] = dict(index)
    return _INDEXED[frame]


def is_vector(kind: types.DataType) -> bool:
    """Tell whether a type is Spark ML's vector."""
    return type(kind).__name__ == "VectorUDT"


def is_text(kind: types.DataType) -> bool:
    """Tell whether a type is one of Spark's strings."""
    return isinstance(kind, (types.StringType, types.VarcharType, types.CharType))


def nesting(kind: types.DataType) -> tuple[int, types.DataType]:
    """Give how deep a type's arrays are nested, and the type of what they hold."""
    if is_vector(kind):
        return 1, types.DoubleType()
    if not isinstance(kind, types.ArrayType):
        return 0, kind
    depth, element = nesting(kind.elementType)
    return depth + 1, element


def is_missing(text: Column) -> Column:
    """Tell whether a text stands for no number or date."""
    return text.isNull() | f.lower(f.trim(text)).isin(*MISSING)


def number(frame: DataFrame, name: str) -> Column:
    """Give a column of numbers, or of their text, as doubles. What is no finite number becomes null."""
    value = f.expr(f"try_cast({quoted(find(frame, name))} as double)")
    return f.when(~_is_not_finite(value), value)


def seconds(frame: DataFrame, name: str) -> Column:
    """Give dates or times as seconds since 1970. One without a zone counts as UTC, so no cluster's zone matters."""
    kind = type_of(frame, name)
    own = find(frame, name)
    if isinstance(kind, types.TimestampType):
        return column(own).cast("double")
    if isinstance(kind, types.DateType):
        return f.unix_date(column(own)).cast("double") * _SECONDS_IN_A_DAY
    text = f"trim(cast({quoted(own)} as string))"
    zone = f"if({text} rlike ':[0-9.]+ ?(Z|UTC|[-+][0-9:]+)$', '', if({text} like '%:%', 'Z', ' 00:00:00Z'))"
    is_dated = f.expr(text).rlike(r"^\d{4}-\d\d?-\d\d?")
    return f.when(is_dated, f.expr(f"try_cast(concat({text}, {zone}) as timestamp)").cast("double"))


def name_of(value: Column, kind: types.DataType) -> Column:
    """Give a category or a class as text. 5.0 is 5, because pandas turns whole numbers with nulls into floats."""
    if not isinstance(kind, types.FractionalType):
        return value.cast("string")
    is_whole = (value == f.rint(value)) & (f.abs(value) < 2.0**63)
    return f.when(is_whole, value.cast("long").cast("string")).when(~f.isnan(value), value.cast("string"))


def levels(frame: DataFrame, name: str) -> list[Column]:
    """Give an array or a vector as it is, and then flattened by one level at a time."""
    kind = type_of(frame, name)
    value = column(find(frame, name))
    if is_vector(kind):
        from pyspark.ml.functions import vector_to_array

        return [f.when(value.isNotNull(), vector_to_array(value))]
    found = [value]
    for _ in range(nesting(kind)[0] - 1):
        found.append(f.flatten(found[-1]))
    return found


def vector_parts(frame: DataFrame, name: str) -> tuple[Column, Column]:
    """Give a vector's struct, and its length, without making it dense."""
    parts = f.unwrap_udt(column(find(frame, name)))
    return parts, f.when(parts.isNotNull(), f.coalesce(parts["size"], f.size(parts["values"])))


def read_feature(frame: DataFrame, feature: Feature) -> Reading:
    """Read a feature. A column's type may differ from the one in training, as long as its values convert."""
    if feature.packed:
        return _packed(frame, feature)
    name = find(frame, feature.column)
    kind = type_of(frame, name)
    if feature.kind == "sparse":
        return _sparse(frame, name, feature)
    if feature.kind == "category":
        return _fine(_category(name, kind, feature))
    if feature.kind == "image":
        _require(isinstance(kind, (types.BinaryType, types.StructType)) or is_text(kind), name, kind, "images or paths")
        return Reading([column(name)], f.when(column(name).isNull(), f"{name} is null"))
    if feature.kind == "text":
        _require(is_text(kind) or isinstance(kind, NUMBERS), name, kind, "text")
        return _fine(f.coalesce(column(name).cast("string"), f.lit("")))
    if feature.kind == "time":
        _require(isinstance(kind, TIMES) or is_text(kind), name, kind, "dates")
        return _fine(seconds(frame, name))
    # `tabular` alone keeps float64, and takes a missing number.
    return _numbers(frame, name, feature.shape, _SQL_TYPES[feature.type], may_be_missing=feature.type == "float64")


def read_label(frame: DataFrame, label: Label) -> Reading:
    """Read a label: a class's name, a list of those, or numbers."""
    name = find(frame, label.column)
    kind = type_of(frame, name)
    if label.kind == "numbers":
        return _numbers(frame, name, label.shape, "double", may_be_missing=False)
    depth, element = nesting(kind)
    if label.separator and not depth:
        # A cell with no tag is empty, and so null.
        parts = f.split(f.coalesce(name_of(column(name), kind), f.lit("")), re.escape(label.separator))
        tags = f.array_remove(f.transform(parts, lambda part: f.trim(part)), "")
        return _fine(f.array_sort(f.array_distinct(tags)))
    _require(depth == (label.kind == "tags"), name, kind, "lists of names" if label.kind == "tags" else "classes")
    if label.kind == "tags":
        names = f.transform(f.filter(column(name), lambda tag: tag.isNotNull()), lambda tag: name_of(tag, element))
        value = f.array_sort(f.array_distinct(names))
    elif label.has_names:
        value = name_of(column(name), kind)
    else:
        value = name_of(number(frame, name), types.DoubleType())
    return Reading([value], f.when(value.isNull(), f"{name} is null"))


def with_paths_from(frame: DataFrame, name: str, root: str) -> DataFrame:
    """Make a column's relative paths start at a folder."""
    path = column(find(frame, name)).cast("string")
    return frame.withColumn(
        find(frame, name), f.when(path.rlike(r"^(/|\w+:/)"), path).otherwise(f.concat(f.lit(f"{root}/"), path))
    )


def read_weight(frame: DataFrame, name: str) -> Reading:
    """Read the rows' weights."""
    kind = type_of(frame, name)
    _require(isinstance(kind, NUMBERS) or is_text(kind), name, kind, "weights")
    value = number(frame, name)
    return Reading([value], f.when(value.isNull() | (value < 0), f"{name} is null, negative or not finite"))


def first_problem(readings: Sequence[Reading]) -> Column:
    """Give the first reason why a row cannot be used, or null."""
    return f.coalesce(*(reading.problem for reading in readings))


def _fine(value: Column) -> Reading:
    return Reading([value], f.lit(None).cast("string"))


def _category(name: str, kind: types.DataType, feature: Feature) -> Column:
    depth, element = nesting(kind)
    is_plain = not isinstance(element, (types.StructType, types.MapType, types.BinaryType)) and not is_vector(kind)
    _require(depth == len(feature.shape) and is_plain, name, kind, "lists of ids" if feature.shape else "ids or names")

    def read(value: Column) -> Column:
        if feature.type == "string":
            return name_of(value, element)
        if isinstance(element, types.IntegralType):
            return value.cast("long")
        digits = f.regexp_extract(name_of(value, element), r"^\s*(-?\d{1,19})(\.0*)?\s*$", 1)
        wide = f.when(digits != "", digits.cast("decimal(19,0)"))
        return f.when(wide.between(-(2**63) + 1, 2**63 - 1), wide.cast("long"))

    return f.transform(f.coalesce(column(name), f.array()), read) if feature.shape else read(column(name))


def _numbers(frame: DataFrame, name: str, shape: Shape, sql_type: str, *, may_be_missing: bool) -> Reading:
    kind = type_of(frame, name)
    depth, element = nesting(kind)
    holds_numbers = isinstance(element, (*NUMBERS, types.NullType)) or (is_text(kind) and not shape)
    _require(holds_numbers and depth == len(shape), name, kind, "arrays of numbers" if shape else "numbers")

    def converted(value: Column) -> Column:
        """Give null for what does not fit, where a cast would round it or raise."""
        if isinstance(element, (types.IntegralType, types.BooleanType)):
            return value.cast(sql_type)
        wide = value.cast("double")
        if sql_type == "long":
            return f.when((wide == f.rint(wide)) & (f.abs(wide) < 2.0**63), value.cast("long"))
        return f.when(~_is_not_finite(wide.cast("float" if sql_type == "float" else "double")), value.cast(sql_type))

    bad_value = f"{name} is null, not finite or not whole" if sql_type == "long" else f"{name} is null or not finite"
    if not shape:
        value = converted(number(frame, name) if is_text(kind) else column(name))
        return _fine(value) if may_be_missing else Reading([value], f.when(value.isNull(), bad_value))
    nested = levels(frame, name)
    values = f.transform(nested[-1], converted)
    misfit = f.lit(False) if shape[0] is None else f.size(nested[0]) != shape[0]
    for outer, length in zip(nested, shape[1:], strict=False):
        misfit |= _has_other_length(outer, length)
    spelt = " x ".join("any" if length is None else str(length) for length in shape)
    problem = f.when(values.isNotNull() & misfit, f"{name} does not have the shape {spelt}")
    if not may_be_missing:
        problem = problem.when(values.isNull() | f.exists(values, lambda value: value.isNull()), bad_value)
    return Reading([values], problem)


def _packed(frame: DataFrame, feature: Feature) -> Reading:
    """Read many columns of single numbers as one array."""
    names = [find(frame, name) for name in feature.packed or ()]
    for name in names:
        kind = type_of(frame, name)
        _require(isinstance(kind, (*NUMBERS, types.NullType)) or is_text(kind), name, kind, "numbers")
    wide = f.expr(f"array({', '.join(f'try_cast({quoted(name)} as double)' for name in names)})")
    values = f.transform(wide.cast(f"array<{_SQL_TYPES[feature.type]}>"), lambda x: f.when(~_is_not_finite(x), x))
    if feature.type == "float64":
        return _fine(values)
    position = f.array_position(f.transform(values, lambda value: value.isNull()), True).cast("int")
    listed = f.split(f.lit("\0".join(names)), "\0")
    return Reading(
        [values], f.when(position > 0, f.concat(f.element_at(listed, position), f.lit(" is null or not finite")))
    )


def _has_other_length(arrays: Column, length: int | None) -> Column:
    return f.exists(arrays, lambda inner: f.size(inner) != length)


def _sparse(frame: DataFrame, name: str, feature: Feature) -> Reading:
    _require(is_vector(type_of(frame, name)), name, type_of(frame, name), "Spark ML vectors")
    parts, length = vector_parts(frame, name)
    indices = f.coalesce(parts["indices"], f.transform(parts["values"], lambda _, index: index))
    values = parts["values"].cast("array<float>")
    problem = f.when(length.isNull() | f.exists(values, _is_not_finite), f"{name} is null or not finite")
    return Reading([indices, values], problem.when(length != feature.width, f"{name} is not {feature.width:,} long"))


def _is_not_finite(value: Column) -> Column:
    return f.isnan(value) | (f.abs(value) == float("inf"))


def _require(fits: bool, name: str, kind: types.DataType, wanted: str) -> None:
    if not fits:
        raise UsageError(f"The column {name} has the type {kind.simpleString()}, and must hold {wanted}. Cast it.")
