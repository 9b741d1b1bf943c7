"""`prepare`, and the dataset that it gives."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sparkdl_sync.storage import PathLike, locate

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from sparkdl_sync.columns.declared import Source


@dataclass(frozen=True)
class Dataset(os.PathLike[str]):
    """A prepared dataset. It can be given wherever its path can. `class_names` are for people."""

    path: str
    splits: dict[str, int]
    classes: list[str] = field(repr=False)
    class_names: list[str] = field(repr=False)
    skipped: int
    fingerprint: str = field(repr=False)
    version: int = 1
    sizes: dict[str, int] = field(default_factory=dict, repr=False)  # the rows that each feature's embedding needs

    def __fspath__(self) -> str:
        return self.path


def prepare(
    source: PathLike | DataFrame,
    dataset: PathLike,
    *,
    features: str | Sequence[str] | Mapping[str, Source] | None = None,
    label: Source | None = None,
    weight: str | None = None,
    val_data: PathLike | DataFrame | None = None,
    recipe: PathLike | None = None,
    update: bool = False,
    seed: int = 0,
    val_fraction: float = 0.1,
    max_skipped: float | None = None,
    max_side: int | None = None,
    exif_orientation: bool | None = None,
    layout: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    image_root: PathLike | None = None,
    writer: str = "pyarrow",
    overwrite: bool = False,
    master: str | None = None,
    **settings: Any,
) -> Dataset:
    """Turn labelled images, or a table, into a shuffled, Petastorm-format dataset.

    Args:
        source: A folder, an archive, a list of labels, a brace pattern of shards, or a Spark DataFrame.
        dataset: Where to write. The dataset appears there whole, or not at all.
        features: With `label`, `weight` and `val_data`, a table's columns and its rows to validate on, as in `fit`.
        recipe: The one that a table is prepared for. By default that is your own model or loop if there are
            `features`, and otherwise `tabular`.
        update: Bring an existing dataset up to the source, as a new version. Only what is new is written.
        seed: Decides the order of the rows, and which images are held out.
        val_fraction: The part of each class to hold out if the source has no validation split.
        max_skipped: The part of the images that may be unreadable. By default 2%, or for a
            small source 20 images but no more than a quarter.
        max_side: Scale down images whose longer side has more pixels than this.
        exif_orientation: Whether images are turned upright. By default they are, except ImageNet's.
        layout: The source's, where it could be either of two.
        image_column: Of a table or a list, where that is not clear.
        label_column: Likewise.
        image_root: Where the relative paths of a list or a DataFrame start.
        writer: "petastorm" has Petastorm's own `materialize_dataset` write the metadata.
        overwrite: Replace a dataset that is already there, once the new one is complete. One that holds
            other files too is refused.
        master: A Spark master, used if no Spark is running. By default Spark runs embedded.
        **settings: Those of `fit` that say how a table is read, such as `split` and `data`.
    """
    from sparkdl_sync.api.fitting import listed_features
    from sparkdl_sync.columns.kinds import checked_label
    from sparkdl_sync.dataset.writing.preparation import Options
    from sparkdl_sync.driver.any_preparation import Preparation
    from sparkdl_sync.driver.table_copies import GivenData
    from sparkdl_sync.sources.layouts.labels import Hints

    target = locate(dataset)
    manifest = Preparation(
        GivenData(source, val_data, listed_features(features), checked_label(label), weight),
        target,
        Options(seed, val_fraction, max_skipped, max_side, exif_orientation),
        Hints(layout, image_column, label_column, None if image_root is None else os.fspath(image_root)),
        None if recipe is None else os.fspath(recipe),
        settings,
        writer,
        overwrite,
        update,
    ).run(master)
    return Dataset(
        path=str(target),
        splits={name: split.rows for name, split in manifest.splits.items()},
        classes=list(manifest.classes),
        class_names=list(manifest.class_names or manifest.classes),
        skipped=manifest.skipped,
        fingerprint=manifest.fingerprint,
        version=manifest.version,
        sizes=manifest.schema.sizes,
    )
