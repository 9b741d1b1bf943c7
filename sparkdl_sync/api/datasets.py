"""`prepare`, and the dataset that it gives."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import PathLike, locate

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


@dataclass(frozen=True)
class Dataset(os.PathLike[str]):
    """A prepared dataset. It can be given wherever its path can. `class_names` are for people."""

    path: str
    splits: dict[str, int]
    classes: list[str] = field(repr=False)
    class_names: list[str] = field(repr=False)
    skipped: int
    fingerprint: str = field(repr=False)

    def __fspath__(self) -> str:
        return self.path


def prepare(
    source: PathLike | DataFrame,
    dataset: PathLike,
    *,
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
) -> Dataset:
    """Turn labelled images into a shuffled, Petastorm-format dataset. If interrupted, the same call resumes.

    Args:
        source: A folder, an archive, a list of labels, a brace pattern of shards, or a Spark DataFrame.
        dataset: Where to write. The dataset appears there whole, or not at all.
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
    """
    from sparkdl_sync.dataset.writing.preparation import Options
    from sparkdl_sync.driver import preparation
    from sparkdl_sync.sources.layouts.labels import Hints
    from sparkdl_sync.sources.table import is_pandas_frame, is_spark_frame

    options = Options(seed, val_fraction, max_skipped, max_side, exif_orientation)
    hints = Hints(layout, image_column, label_column, None if image_root is None else os.fspath(image_root))
    target = locate(dataset)
    if is_pandas_frame(source):
        raise UsageError("prepare takes a Spark DataFrame. Use spark.createDataFrame(frame), or give fit the frame.")
    images = source if is_spark_frame(source) else locate(cast(PathLike, source))
    manifest = preparation.prepare(images, target, options, hints, writer, master, overwrite=overwrite)
    return Dataset(
        path=str(target),
        splits={name: split.rows for name, split in manifest.splits.items()},
        classes=list(manifest.classes),
        class_names=list(manifest.class_names or manifest.classes),
        skipped=manifest.skipped,
        fingerprint=manifest.fingerprint,
    )
