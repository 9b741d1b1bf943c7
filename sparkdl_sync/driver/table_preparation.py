"""Runs `prepare` for a table, which is written as a run would write its own copy."""

from __future__ import annotations

import functools

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import say
from sparkdl_sync.dataset.manifest import Manifest, read_manifest
from sparkdl_sync.dataset.writing import chosen_split, new_versions, staging, table_updates
from sparkdl_sync.driver import given_tables
from sparkdl_sync.driver.given_data import unmet_by
from sparkdl_sync.driver.given_tables import GetExecutors
from sparkdl_sync.driver.preparation import folders_read_by, updating
from sparkdl_sync.driver.table_copies import GivenData, copy_table, open_both
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.partitions import Batches
from sparkdl_sync.sources.table import is_spark_frame
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.replacing import require_outside


def check_table(given: GivenData, target: Location, *, overwrite: bool, is_update: bool) -> None:
    """Make every check that starts no Spark job."""
    inputs = []
    for table in (given.data, given.val_data):
        if is_spark_frame(table):
            inputs += folders_read_by(table) if target.exists() else []
        elif table is not None and not given_tables.is_frame(table) and not given_tables.may_be_in_catalog(table):
            given_tables.require_table(locate(table))
            require_outside(target, locate(table))
            inputs.append(locate(table))
    if not is_update:
        staging.require_free(target, overwrite=overwrite, inputs=inputs)
    target.require_writable()


def prepare_table(
    config: RunConfig, given: GivenData, target: Location, executors: GetExecutors, *, overwrite: bool
) -> Manifest:
    """Write a table as a dataset, and give its manifest."""
    with staging.staged(target, overwrite=overwrite) as stage:
        stage.dataset.remove()
        stage.work.remove()
        copy_table(config, given, stage.work, executors).rename(stage.dataset)
    manifest = read_manifest(target)
    say(f"Wrote {target}: {', '.join(f'{split.rows:,} {name}' for name, split in manifest.splits.items())} rows.")
    return manifest


def update_table(config: RunConfig, given: GivenData, target: Location, executors: GetExecutors) -> Manifest:
    """Bring a dataset up to its table. A DataFrame may hold only the new rows, so it removes none."""

    def change(old: Manifest, stage: staging.Stage) -> new_versions.Change | None:
        if unmet := next(unmet_by(old, config, given), None):
            raise UsageError(f"{target} was prepared {unmet}. Leave that out, or prepare it anew with --overwrite.")
        if (given.val_data is not None) != bool(old.holdout and old.holdout.by == "val_data"):
            was = "without" if given.val_data is not None else "with"
            raise UsageError(f"{target} was prepared {was} val_data. Update it in the same way.")
        table, val_table = open_both(config, given, old.schema.sources, executors)
        removes = not (given_tables.is_frame(given.data) or given_tables.is_frame(given.val_data))
        if not (removes or val_table or any(table.partitions.select(table.names[:1]).results(_has_rows))):
            return None
        if old.holdout and old.holdout.column:
            table, val_table = chosen_split.sides(table, old.holdout)
        scattered = functools.partial(given_tables.with_paths_scattered, schema=old.schema, executors=executors)
        both = (scattered(table), val_table and scattered(val_table))
        read = functools.partial(given_tables.partitions_of, executors=executors)
        return table_updates.change_of(target, old, both, stage.dataset, read, removes=removes)

    return updating(target, change)


def _has_rows(batches: Batches) -> bool:
    return any(map(len, batches))
