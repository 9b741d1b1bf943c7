"""Making datasets."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast
from urllib.parse import unquote

from sparkdl_sync.api.petastorm import require_petastorm
from sparkdl_sync.console import count, say
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.storage import Location, PathLike, locate
from sparkdl_sync.storage.replacing import require_outside

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from sparkdl_sync.data.ingest.index.file import File
    from sparkdl_sync.data.ingest.layouts.found import Hints
    from sparkdl_sync.data.ingest.preparation import Options

_MIN_SIDE = 8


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
    from sparkdl_sync.data.ingest.layouts.found import Hints
    from sparkdl_sync.data.ingest.preparation import Options

    options = Options(seed, val_fraction, max_skipped, max_side, exif_orientation)
    hints = Hints(layout, image_column, label_column, None if image_root is None else os.fspath(image_root))
    return prepare_with(source, dataset, options, hints, writer, master, overwrite=overwrite)


def prepare_with(
    source: PathLike | DataFrame,
    dataset: PathLike,
    options: Options,
    hints: Hints,
    writer: str = "pyarrow",
    master: str | None = None,
    *,
    overwrite: bool = False,
) -> Dataset:
    from sparkdl_sync.data.ingest import layouts, preparation, staging
    from sparkdl_sync.data.ingest.index.tree import Tree

    target = locate(dataset)
    frame = cast("DataFrame", source) if hasattr(type(source), "mapInArrow") else None
    place = locate(cast(PathLike, source)) if frame is None else None
    read = _folders_read_by(frame) if frame is not None and target.exists() else []
    root, given = check_prepare(place, target, options, hints, writer, overwrite=overwrite, inputs=read)

    from sparkdl_sync.cluster.spark import ingest

    with staging.staged(target, overwrite=overwrite) as stage, contextlib.ExitStack() as stack:
        executors = ingest.Executors(stack, master, [stage.work.parent, *([root] if frame is None else [])])
        tree = Tree(root, stage.work, executors.map)
        if frame is None:
            say(f"Reading {place}.")
            found = layouts.detect(tree, given, hints)
        else:
            from sparkdl_sync.cluster.spark import dataframes

            columns = dataframes.columns_of(frame, hints)
            found = dataframes.recognise(frame, columns, root, stage.work)
        materializer = executors.materialized if writer == "petastorm" else None
        manifest = preparation.write_dataset(tree, found, stage, options, executors.map, materializer)
    rows = {name: split.rows for name, split in manifest.splits.items()}
    classes = list(manifest.classes)
    sizes = ", ".join(f"{number:,} {name}" for name, number in rows.items())
    say(f"Wrote {target}: {sizes} images in {count(len(classes), 'class', 'classes')}.")
    return Dataset(
        str(target), rows, classes, list(manifest.class_names or classes), manifest.skipped, manifest.fingerprint
    )


def check_prepare(
    source: Location | None,
    target: Location,
    options: Options,
    hints: Hints,
    writer: str,
    *,
    overwrite: bool,
    inputs: Sequence[Location] = (),
) -> tuple[Location, list[File]]:
    """Make every check that needs no Spark. It gives the source's folder, and the files in it that were named.

    `inputs` are what the command reads beside `source`.
    """
    from sparkdl_sync.data.ingest import staging
    from sparkdl_sync.data.ingest.layouts import LAYOUTS, given

    _check_options(options)
    for name, value, choices in (("layout", hints.layout, list(LAYOUTS)), ("writer", writer, ["pyarrow", "petastorm"])):
        if value is not None and value not in choices:
            raise UsageError(f"There is no {name} '{value}'.{did_you_mean(value, choices)} Use {', '.join(choices)}.")
    if writer == "petastorm":
        require_petastorm()
    if hints.image_root and not (images := locate(hints.image_root)).is_dir():
        raise UsageError(f"--image-root {images} is not a folder.{images.suggestion()}")
    root, files = given.resolve(source) if source else (locate(hints.image_root or "."), [])
    read = list(inputs)
    if source:
        # Inside the source, a dataset could be taken for a class the next time.
        require_outside(target, source)
        read += places_read(source, root, files)
    if hints.image_root:
        read.append(locate(hints.image_root))
    staging.require_free(target, overwrite=overwrite, inputs=read)
    target.require_writable()
    return root, files


def places_read(source: Location, root: Location, files: Sequence[File]) -> list[Location]:
    """Give a source, and the files that it names if it is a pattern."""
    return [source, *(root / file.path for file in files)]


def _folders_read_by(frame: DataFrame) -> list[Location]:
    """Give the folders of the files behind a DataFrame, as far as Spark knows them."""
    folders = []
    for uri in {file.rpartition("/")[0] for file in frame.inputFiles()}:
        with contextlib.suppress(UsageError):  # We cannot write to a store whose scheme we do not know.
            folders.append(locate(unquote(uri)))
    return folders


def _check_options(options: Options) -> None:
    if not isinstance(options.seed, numbers.Integral) or options.seed < 0:
        raise UsageError(f"The seed is {options.seed!r}; use a whole number, 0 or more.")
    if not 0 < options.val_fraction < 1:
        raise UsageError(
            f"The validation fraction is {options.val_fraction}; use a value between 0 and 1, such as 0.1."
        )
    if options.max_skipped is not None and not 0 <= options.max_skipped <= 1:
        raise UsageError(f"--max-skipped is {options.max_skipped}; use a fraction from 0 to 1, such as 0.05.")
    if options.max_side is not None and (
        not isinstance(options.max_side, numbers.Integral) or options.max_side < _MIN_SIDE
    ):
        raise UsageError(f"--max-side is {options.max_side!r}; use a whole number of pixels, {_MIN_SIDE} or more.")
