"""Decides what a call of `prepare` is for: images or a table, and a new dataset or an update."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sparkdl_sync.columns.declared import column_of
from sparkdl_sync.columns.image import holds_images
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.config.schema import CUSTOM, RunConfig, flatten
from sparkdl_sync.dataset.manifest import Manifest, is_dataset, read_manifest
from sparkdl_sync.dataset.writing import new_versions
from sparkdl_sync.dataset.writing.preparation import Options
from sparkdl_sync.driver import given_tables, preparation, table_preparation
from sparkdl_sync.driver.table_copies import GivenData
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.selection import ModelNeeds
from sparkdl_sync.sources.layouts.labels import Hints
from sparkdl_sync.sources.table import is_pandas_frame, is_spark_frame
from sparkdl_sync.storage import Location, locate

# The settings that decide what is stored.
_OF_READING = ("data.", "split.", "text.", "model")


@dataclass(frozen=True)
class Preparation:
    given: GivenData
    target: Location
    options: Options
    hints: Hints
    recipe: str | None
    settings: Mapping[str, Any]
    writer: str = "pyarrow"
    overwrite: bool = False
    update: bool = False

    def check(self) -> None:
        """Make every check that starts no Spark job."""
        if self.update and self.overwrite:
            raise UsageError("update keeps a dataset's rows, and overwrite replaces them. Keep one of the two.")
        flags = {"overwrite": self.overwrite, "is_update": self._is_update}
        if self._is_table:
            self._config(CUSTOM)
            table_preparation.check_table(self.given, self.target, **flags)
        elif self._is_described or is_pandas_frame(self.given.data):
            raise UsageError(f"{self.target} is a dataset of images. Update it as it was prepared.")
        else:
            preparation.check_prepare(self._images, self.target, self.options, self.hints, self.writer, **flags)

    def run(self, master: str | None) -> Manifest:
        self.check()
        if self._is_table:
            with contextlib.ExitStack() as stack:
                manifest = self._of_table(given_tables.lazy_executors(stack, master, None))
        elif self._is_update:
            manifest = preparation.update(self._images, self.target, self.options, self.hints, master)
        else:
            arguments = (self._images, self.target, self.options, self.hints, self.writer, master)
            manifest = preparation.prepare(*arguments, overwrite=self.overwrite)
        if self.update and manifest.version == 1:
            new_versions.tidy(self.target, manifest)
        return manifest

    def _of_table(self, executors: given_tables.GetExecutors) -> Manifest:
        given = self.given._replace(label=self.given.label or self.hints.label_column)
        given = given._replace(needs=ModelNeeds(usual_label="optional" if given.features else "needed"))
        config = self._config(CUSTOM if given.features else "tabular")
        if self._is_update:
            return table_preparation.update_table(config, given, self.target, executors)
        if not (given.features or self.recipe):
            _require_no_images(given, executors)
        return table_preparation.prepare_table(config, given, self.target, executors, overwrite=self.overwrite)

    @property
    def _is_update(self) -> bool:
        return self.update and is_dataset(self.target)

    @property
    def _is_table(self) -> bool:
        if self._is_update:
            return not read_manifest(self.target).schema.has_ids
        return self._is_described or is_pandas_frame(self.given.data)

    @property
    def _is_described(self) -> bool:
        """Whether the call has any of the arguments that only a table takes."""
        given = self.given
        return (
            bool(given.features or given.label or given.weight or self.recipe or self.settings)
            or given.val_data is not None
        )

    @property
    def _images(self) -> Any:
        return self.given.data if is_spark_frame(self.given.data) else locate(self.given.data)

    def _config(self, usual_recipe: str) -> RunConfig:
        settings = flatten(dict(self.settings))
        of_images = replace(self.options, seed=0) != Options() or replace(self.hints, label_column=None) != Hints()
        if of_images or self.writer != "pyarrow":
            raise UsageError(
                "For a table, prepare takes none of the options for images, such as val_fraction, max_side or "
                "image_column. Use split for the rows that validate, and sds.Image among the features."
            )
        config = resolve(self.recipe or usual_recipe, settings | {"seed": self.options.seed})
        if others := [name for name in settings if not name.startswith(_OF_READING)]:
            raise UsageError(f"{others[0]} is a setting of training. prepare takes data, split, text and model.")
        return config


def _require_no_images(given: GivenData, executors: given_tables.GetExecutors) -> None:
    """`tabular` would pass them over."""
    known = [column_of(given.label)] if given.label else []
    for field in given_tables.open_table(given.data, known, executors).partitions.schema:
        if holds_images(field.type):
            raise UsageError(
                f"The column {field.name} may hold images. To learn from them, give label_column= in place of label=, "
                f"or features={field.name!r}. To learn from the other columns, give recipe='tabular'."
            )
