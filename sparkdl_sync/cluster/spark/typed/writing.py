"""Writes a DataFrame as a typed dataset, whose rows and order do not depend on its partitions."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as f

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.cluster.spark import repeats, tables
from sparkdl_sync.cluster.spark.typed.fitting import fitted
from sparkdl_sync.cluster.spark.typed.rows import checked, feature_keys, stored_rows, value_keys
from sparkdl_sync.console import some
from sparkdl_sync.dataset import encoding_files
from sparkdl_sync.dataset.manifest import TYPED_VERSION, Manifest, Split, is_dataset
from sparkdl_sync.dataset.petastorm_metadata import typed_metadata
from sparkdl_sync.dataset.typed import Feature, Label, Typed
from sparkdl_sync.dataset.writing import class_warnings, typed_writer
from sparkdl_sync.errors import UsageError
from sparkdl_sync.schedule.shards import FILE_BYTES
from sparkdl_sync.sources.layouts.found import MAX_CLASSES
from sparkdl_sync.storage import Location

_BYTES_OF_AN_IMAGE_FILE = 100_000
_IMAGES_MEASURED = 15


class _Tally(NamedTuple):
    """What identifies some rows: how many each split has, and the sum of their hashes."""

    counts: dict[str, int]
    hashes: dict[str, int]
    bytes: int  # an estimate, for the larger split


def write_for_training(
    frame: DataFrame,
    val_frame: DataFrame | None,
    typed: Typed,
    given_files: Mapping[str, bytes],
    seed: int,
    folder: Location,
    *,
    for_recipe: bool,
) -> Location:
    """Write a dataset in `folder`. Its name follows from its content, so that the same rows are written once.

    `given_files` are the encoding files that do not follow from the rows, such as tokenizers.
    """
    rows = stored_rows(frame, typed, seed)
    rows = tables.with_split(rows, None if val_frame is None else stored_rows(val_frame, typed, seed))
    with checked(rows, typed, for_recipe=for_recipe) as rows:
        tally = _tally(rows, typed)
        spread = repeats.spread(rows, sum(tally.counts.values()), hold_out=val_frame is None) if tally.counts else None
        if spread is not None:
            rows = spread
            tally = _tally(rows, typed)
        if len(tally.counts) < 2:
            raise tables.too_few(sum(tally.counts.values()))

        digests = encoding_files.digests(given_files)
        # The same values give the same dataset, whatever type their column had.
        described = typed.model_dump(exclude={"features": {"__all__": {"given_type"}}})
        identity = json.dumps([described, tally, digests, seed, for_recipe], sort_keys=True)
        fingerprint = hashlib.sha256(identity.encode()).hexdigest()
        dataset = folder / f"typed-{fingerprint[:16]}"
        if is_dataset(dataset):
            return dataset
        class_rows = _class_rows(rows, typed.label)
        classes = sorted(
            {name for name, _ in class_rows}, key=float if typed.label and not typed.label.has_names else str
        )
        class_warnings.warn_of_spellings(classes)
        class_warnings.warn_of_combinations(classes)
        typed, files = fitted(rows, typed, for_recipe=for_recipe)
        encoding_files.write(dataset, files | dict(given_files))
        _write(rows, typed, tally, classes, class_rows, fingerprint, seed, dataset)
    return dataset


def write_for_evaluation(
    frame: DataFrame,
    typed: Typed,
    classes: Sequence[str],
    class_numbers: Sequence[int | None] | None,
    dataset: Location,
    *,
    for_recipe: bool,
) -> None:
    """Write all of a DataFrame as the validation split of a dataset that has a model's own columns and classes.

    Where a label of numbers stands for classes, `class_numbers` are the values that it may have.
    """
    with checked(stored_rows(frame, typed, 0).withColumn("split", f.lit("val")), typed, for_recipe=for_recipe) as rows:
        tally = _tally(rows, typed)
        if not tally.counts:
            raise UsageError(f"The table has no rows {'with a label ' if typed.label else ''}to evaluate on.")
        class_rows = _class_rows(rows, typed.label)
        unknown = sorted({name for name, _ in class_rows} - set(classes))
        if class_numbers and typed.label:
            values = rows.select(f.explode("label") if typed.label.shape else f.col("label")).distinct()
            found = {row[0] for row in values.limit(len(class_numbers) + 1).collect()}
            unknown = [f"{value:g}" for value in sorted(found - set(class_numbers))]
        if unknown and typed.label:
            raise UsageError(
                f"The label {typed.label.column} has classes that the model was not trained on: {some(unknown)}. "
                "Leave their rows out."
            )
        _write(rows, typed, tally, classes, class_rows, "", 0, dataset)


def _tally(rows: DataFrame, typed: Typed) -> _Tally:
    features = feature_keys(typed)
    stored = set(value_keys(typed))
    sizes = [_bytes(key, kind, features.get(key)) for key, kind in rows.dtypes if key in stored]
    size = f.aggregate(f.array(*sizes).cast("array<long>"), f.lit(0).cast("long"), lambda total, one: total + one)
    measures = [f.count("*"), f.sum(f.col("order").cast("decimal(38,0)")), f.sum(size)]
    by_split = sorted(rows.groupBy("split").agg(*measures).collect())
    return _Tally(
        counts={split: number for split, number, _, _ in by_split},
        hashes={split: int(hashes) for split, _, hashes, _ in by_split},
        bytes=max((size for *_, size in by_split), default=0),
    )


def _bytes(key: str, kind: str, feature: Feature | None) -> Column:
    if kind.startswith("array"):
        return 8 * f.greatest(f.size(key), f.lit(0))
    if feature and feature.kind == "image" and kind != "binary":
        return f.lit(_BYTES_OF_AN_IMAGE_FILE)
    return f.coalesce(f.octet_length(key), f.lit(0)) if kind in ("string", "binary") else f.lit(8)


def _class_rows(rows: DataFrame, label: Label | None) -> dict[tuple[str, str], int]:
    """Count the rows by their class and their split."""
    if label is None or label.kind == "numbers":
        return {}
    counted = tables.class_rows(rows.withColumn("label", f.explode("label")) if label.kind == "tags" else rows)
    if len({name for name, _ in counted}) >= MAX_CLASSES:
        raise UsageError(f"The label {label.column} has over {MAX_CLASSES:,} classes. Is it the right column?")
    return counted


def _write(
    rows: DataFrame,
    typed: Typed,
    tally: _Tally,
    classes: Sequence[str],
    class_rows: Mapping[tuple[str, str], int],
    fingerprint: str,
    seed: int,
    dataset: Location,
) -> None:
    """Write the files, then Petastorm's description of them, and last the manifest."""
    write = functools.partial(typed_writer.write_files, dataset, typed, classes)
    values = list(map(f.col, value_keys(typed)))
    files, hashes = tables.written(rows, values, ceil_div(tally.bytes, FILE_BYTES), write)
    splits = {
        name: Split(rows=size, class_rows=tuple(class_rows.get((c, name), 0) for c in classes), files=files[name])
        for name, size in tally.counts.items()
    }
    tables.require_same_rows(splits, hashes, sum(tally.hashes.values()))
    for name, split in splits.items():
        (dataset / name / "_common_metadata").write(typed_metadata(split, typed))
    sides = _image_sides(rows, typed)
    Manifest(
        format_version=TYPED_VERSION,
        fingerprint=fingerprint,
        seed=seed,
        classes=tuple(classes),
        typical_side=sides[len(sides) // 2],
        side_range=(sides[0], sides[-1]),
        skipped=0,
        source="a table",
        typed=typed,
        splits=splits,
    ).write(dataset)


def _image_sides(rows: DataFrame, typed: Typed) -> list[int]:
    """Give the shorter sides of the first few images, in order of size. Without images, there is one side of 0."""
    images = [(key, feature.column) for key, feature in feature_keys(typed).items() if feature.kind == "image"]
    if not images:
        return [0]
    key, name = images[0]
    first = rows.select("order", key).orderBy("order").limit(_IMAGES_MEASURED).select(key)
    return sorted(
        row.side for row in first.mapInArrow(functools.partial(typed_writer.sides, name), "side int").collect()
    )
