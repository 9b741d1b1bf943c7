"""Decides what kind of data a user gave. It starts no Spark, and writes nothing.

To add a kind, define its type here, return it from `classify`, and give it a case in `given_data.resolve_data`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

import pyarrow as pa

from sparkdl_sync.dataset import foreign
from sparkdl_sync.dataset.manifest import is_dataset
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.sources import image_columns
from sparkdl_sync.sources.index.tree import Listing
from sparkdl_sync.sources.layouts import parquet
from sparkdl_sync.storage import Location, locate

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


@dataclass(frozen=True)
class Absent:
    """A path at which there is nothing. It may be a brace pattern."""

    location: Location


@dataclass(frozen=True)
class Prepared:
    """A dataset, with a manifest."""

    location: Location


@dataclass(frozen=True)
class OwnCopy:
    """The dataset that a run made for itself when it was started."""

    location: Location


@dataclass(frozen=True)
class ImageSource:
    """Images that `prepare` reads: folders, archives, lists and the like."""

    location: Location


@dataclass(frozen=True)
class ImageParquet:
    """Parquet with a column of images."""

    location: Location
    listing: Listing


@dataclass(frozen=True)
class NumberParquet:
    """Parquet whose features are columns of numbers."""

    location: Location
    listing: Listing
    features: Sequence[str]


@dataclass(frozen=True)
class CsvTable:
    """CSV that a model of tables scores. To `classify`, any CSV is a list of images."""

    location: Location


@dataclass(frozen=True)
class ImageFrame:
    """A DataFrame with a column of images, or of their paths."""

    frame: DataFrame


@dataclass(frozen=True)
class NumberFrame:
    """A DataFrame whose features are columns of numbers."""

    frame: DataFrame
    features: Sequence[str]


DataKind = (
    Absent | Prepared | OwnCopy | ImageSource | ImageParquet | NumberParquet | CsvTable | ImageFrame | NumberFrame
)


def classify(data: Any, features: Sequence[str] | None = None, run: RunFolder | None = None) -> DataKind:
    """Tell what a path or a DataFrame holds.

    Args:
        data: What the user gave.
        features: The columns that the user named as the model's input, if any.
        run: The run that the data is for, if any.
    """
    if is_dataframe(data):
        from sparkdl_sync.cluster.spark.dataframes import arrow_schema

        numbers = _number_columns(arrow_schema(data), features, "The DataFrame")
        return NumberFrame(data, numbers) if numbers else ImageFrame(data)

    location = locate(data)
    if not location.exists():
        return Absent(location)
    if is_dataset(location):
        is_own = run is not None and location.parent == run.data and run.is_started()
        return OwnCopy(location) if is_own else Prepared(location)
    listing = foreign.list_on_driver(location)
    if len(parquet.data_files(listing)) <= len(listing.images()):
        return ImageSource(location)
    schema = parquet.read_schema(listing, *parquet.current_files(listing))
    numbers = _number_columns(schema, features, location)
    return NumberParquet(location, listing, numbers) if numbers else ImageParquet(location, listing)


def schema_of(kind: ImageFrame | ImageParquet) -> pa.Schema:
    """Give the columns of a table of images."""
    if isinstance(kind, ImageParquet):
        return parquet.read_schema(kind.listing, *parquet.current_files(kind.listing))
    from sparkdl_sync.cluster.spark.dataframes import arrow_schema

    return arrow_schema(kind.frame)


def is_dataframe(data: object) -> TypeGuard[DataFrame]:
    """Recognise a DataFrame of classic Spark or of Spark Connect, without importing either."""
    return hasattr(type(data), "mapInArrow")


def _number_columns(schema: pa.Schema, named: Sequence[str] | None, where: object) -> Sequence[str]:
    """Give a table's columns of numeric features. A table of images has none."""
    if not named and "features" not in schema.names:
        return []
    features = named or ["features"]
    if len(features) > 1:
        return features
    name = image_columns.require_column(features[0], schema.names, where)
    column_type = schema.field(name).type
    holds_paths = image_columns.is_text(column_type) and name.lower() in image_columns.PATH_COLUMNS
    return [] if holds_paths or image_columns.holds_images(column_type) else features
