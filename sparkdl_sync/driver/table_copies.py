"""Makes the dataset that a run keeps in its own folder, when it is given a table."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.declared import Declared, Source, column_of
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import some
from sparkdl_sync.dataset.manifest import Manifest, is_dataset, read_manifest
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.dataset.writing import chosen_split, staged_rows, tables
from sparkdl_sync.driver import given_tables
from sparkdl_sync.driver.given_tables import GetExecutors
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.formats.migrations import manifests
from sparkdl_sync.recipes.features import decide_schema
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.recipes.selection import ModelNeeds, Selection
from sparkdl_sync.sources.partitions import Batches
from sparkdl_sync.sources.table import Table
from sparkdl_sync.storage import Location

_OF_SPELLING = ("spelling", "spellings", "dates")


class GivenData(NamedTuple):
    """The arguments of `fit` that say what to train on. `data` and `val_data` are paths, tables or DataFrames."""

    data: Any
    val_data: Any = None
    features: Sequence[str] | Mapping[str, Source] | None = None
    label: Source | None = None
    weight: str | None = None
    needs: ModelNeeds = ModelNeeds()


def is_read_as_table(config: RunConfig, data: Location) -> bool:
    """Tell, without opening it, whether a recipe can take a path only for a table."""
    return not recipe_of(config).reads_images and not is_dataset(data)


def copy_table(
    config: RunConfig, given: GivenData, folder: Location, executors: GetExecutors, begun_on: Location | None = None
) -> Location:
    """Write a dataset in `folder`, and give its place. `begun_on` is the copy that the run has trained on so far."""
    features = given.features or config.data.features
    named_label = column_of(given.label) if given.label else config.data.label_column
    named = list(map(column_of, features.values() if isinstance(features, Mapping) else features))
    table, val_table = open_both(config, given, [named_label] if named_label else ["label", *named], executors)
    recipe = recipe_of(config)
    label = _label_in(table, named_label, ModelNeeds(usual_label="unused") if recipe.may_lack_label else given.needs)
    named_weight = given.weight or config.data.weight_column
    weight = table.field(named_weight).name if named_weight else None
    skips_unlabelled = not (recipe.needs_labels or config.data.label_separator)
    holdout = None
    if config.split.column:
        holdout = chosen_split.decided(table, config.split, config.seed, label if skips_unlabelled else None)
        table, val_table = chosen_split.sides(table, holdout)
    declared = given.label if isinstance(given.label, Declared) else None
    selection = Selection(table, val_table, features, label, weight, given.needs, skips_unlabelled, declared)
    schema, files = decide_schema(recipe, config, selection, folder)
    scattered = functools.partial(given_tables.with_paths_scattered, schema=schema, executors=executors)
    both = (scattered(table), val_table and scattered(val_table))
    if begun_on and _holds_the_rows(begun_on, both, schema, bool(features), executors):
        return begun_on
    return tables.write_for_training(
        *both, schema, files, config.seed, folder, needs_labels=recipe.needs_labels, holdout=holdout
    )


def open_both(
    config: RunConfig, given: GivenData, known: Sequence[str], executors: GetExecutors
) -> tuple[Table, Table | None]:
    """Open the data, and any `val_data`. One of the `known` columns marks a CSV file's header."""
    if given.val_data is not None and config.split.column:
        raise UsageError("split and val_data both say which rows validate. Keep one of them.")
    table = given_tables.open_table(given.data, known, executors)
    return table, None if given.val_data is None else given_tables.open_table(given.val_data, known, executors)


def _label_in(table: Table, named: str | None, needs: ModelNeeds) -> str | None:
    name = named or "label"
    if table.has(name) and (named or needs.usual_label != "unused"):
        return str(table.field(name).name)
    if named or needs.usual_label == "needed":
        raise UsageError(
            f"The table has no column '{name}' to predict.{did_you_mean(name, table.names)} "
            f"It has: {some(table.names, 30)}. Name the label with data.label_column, or with label= in Python."
        )
    return None


def _holds_the_rows(
    copy: Location, both: tuple[Table, Table | None], schema: Schema, are_named: bool, executors: GetExecutors
) -> bool:
    """Compare a table with a copy whose fingerprint it cannot have, by reading both with the copy's own rules."""
    if not is_dataset(copy) or not manifests.has_other_hashes((manifest := read_manifest(copy)).format_version):
        return False
    table, val_table = both
    if _choice(manifest.schema, are_named) != _choice(schema, are_named) or not all(
        map(table.has, manifest.schema.sources)
    ):
        return False
    twins = {column.sources: column for column in schema.columns}
    own = manifest.schema.with_columns([_spelt_like(each, twins.get(each.sources)) for each in manifest.schema.columns])
    stored = [_stored_table(copy, manifest, split, executors) for split in ("train", "val")]
    sums = []
    for train, val in (both, stored):
        hashes = staged_rows.census(own, tables.both_splits(train, val, own, 0, needs_labels=False)).hashes
        sums.append(hashes if val_table else hashes.total())
    return sums[0] == sums[1]


def _choice(schema: Schema, are_named: bool) -> list[object]:
    """Give what a call chooses of a table."""
    features = [(source, getattr(each, "min_count", 0)) for each in schema.features for source in each.sources]
    return [schema.layout, are_named and features, *(each and each.source for each in (schema.label, schema.weight))]


def _spelt_like(column: Column, twin: Column | None) -> Column:
    return column.changed(
        **{name: getattr(twin, name) for name in _OF_SPELLING if hasattr(column, name) and hasattr(twin, name)}
    )


def _stored_table(copy: Location, manifest: Manifest, split: str, executors: GetExecutors) -> Table:
    def cells(numbers: range) -> Batches:
        reader = SplitReader(copy, manifest, split, manifest.schema.arrow_schema().names)
        yield pa.RecordBatch.from_pydict(manifest.schema.cells_of(reader.rows_at(numbers)))

    ends = [0, *itertools.accumulate(manifest.splits[split].group_rows)]
    pieces = [functools.partial(cells, range(*pair)) for pair in itertools.pairwise(ends)]
    size = sum(manifest.splits[split].group_bytes)
    return Table(given_tables.partitions_of(pieces, next(cells(range(1))).schema, size, executors))
