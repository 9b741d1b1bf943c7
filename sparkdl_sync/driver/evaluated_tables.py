"""Writes a table in the form in which a trained model can be measured on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sparkdl_sync.cluster.spark.dataframes import columns_of
from sparkdl_sync.cluster.spark.executors import Executors
from sparkdl_sync.cluster.spark.typed import describing, writing
from sparkdl_sync.config.features import Image
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.dataset.manifest import Table
from sparkdl_sync.dataset.packing import packed
from sparkdl_sync.dataset.typed import Label, Typed
from sparkdl_sync.driver.given_tables import open_table, with_image_paths
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.layouts.found import Hints
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def write_table(
    config: RunConfig, spec: TaskSpec, data: Any, executors: Callable[[], Executors], dataset: Location
) -> None:
    """Write a DataFrame, Parquet or CSV as a typed dataset, whichever kind the model was trained on."""
    frame = open_table(data, _known_column(spec), executors)
    if spec.typed:
        typed = spec.typed
    elif spec.table:
        typed = _for_numbers(frame, spec.table, has_names=spec.named_labels)
    else:
        typed = _for_images(frame, config)
    frame = with_image_paths(frame, data, [each.column for each in typed.features if each.kind == "image"])
    is_numbered = typed.label and typed.label.kind == "numbers" and spec.output_kind in ("classes", "binary")
    numbers = [*range(len(spec.classes)), spec.loss_use.ignored_label] if is_numbered else None
    dataset.make_private_folder()
    writing.write_for_evaluation(frame, typed, spec.classes, numbers, dataset, for_recipe=spec.own is None)


def _known_column(spec: TaskSpec) -> str:
    if spec.label:
        return spec.label.column
    return spec.typed.features[0].column if spec.typed else "label"


def _for_numbers(frame: DataFrame, table: Table, *, has_names: bool) -> Typed:
    sources = {f"x{number}": name for number, name in enumerate(table.features)}
    features = describing.describe_features([frame], sources)
    width = sum(feature.width for feature in features)
    if width != table.width or any(feature.is_ragged for feature in features):
        raise UsageError(
            f"The model takes {table.width} features, and {', '.join(table.features)} hold other than that."
        )
    label = describing.describe_label([frame], table.label)
    if label.kind == "numbers" and not has_names and label.width != table.label_width:
        raise UsageError(f"The label {table.label} has {label.width} values, and the model has {table.label_width}.")
    if has_names:
        label = Label(column=label.column, kind="class")
    return Typed(layout="joined", features=tuple(packed(features, "joined")), label=label)


def _for_images(frame: DataFrame, config: RunConfig) -> Typed:
    hints = Hints(image_column=config.data.image_column, label_column=config.data.label_column)
    chosen = columns_of(frame, hints, ("a column called image", "a column called label"))
    features = describing.describe_features([frame], {"image": Image(chosen.image)})
    return Typed(layout="single", features=tuple(features), label=Label(column=chosen.label, kind="class"))
