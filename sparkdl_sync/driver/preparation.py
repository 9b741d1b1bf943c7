"""Runs `prepare` on the driver: checks the request, recognises the source, and has executors write the dataset."""

from __future__ import annotations

import contextlib
import importlib.util
import numbers
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import TYPE_CHECKING
from urllib.parse import unquote

from sparkdl_sync.console import count, say
from sparkdl_sync.dataset.manifest import Manifest, is_dataset, read_manifest, require_files
from sparkdl_sync.dataset.writing import image_updates, new_versions, staging
from sparkdl_sync.dataset.writing.preparation import Options, write_dataset
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.formats.migrations import manifests
from sparkdl_sync.sources import layouts
from sparkdl_sync.sources.index.tree import Tree
from sparkdl_sync.sources.layouts import given
from sparkdl_sync.sources.layouts.labels import Hints, Labelled
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.replacing import require_outside

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from sparkdl_sync.cluster.spark.executors import Executors

_MIN_SIDE = 8
_PETASTORMS_LAST_PYARROW = 14


def prepare(
    source: Location | DataFrame,
    target: Location,
    options: Options,
    hints: Hints,
    writer: str = "pyarrow",
    master: str | None = None,
    *,
    overwrite: bool = False,
) -> Manifest:
    """Write a source of images as a dataset, and give its manifest."""
    root = check_prepare(source, target, options, hints, writer, overwrite=overwrite)
    with staging.staged(target, overwrite=overwrite) as stage, contextlib.ExitStack() as stack:
        executors, tree, found = _recognised(source, root, hints, stage, stack, master)
        materializer = executors.materialized if writer == "petastorm" else None
        manifest = write_dataset(tree, found, stage, options, executors.map, materializer)
    sizes = ", ".join(f"{split.rows:,} {name}" for name, split in manifest.splits.items())
    say(f"Wrote {target}: {sizes} images in {count(len(manifest.classes), 'class', 'classes')}.")
    return manifest


def update(
    source: Location | DataFrame, target: Location, options: Options, hints: Hints, master: str | None
) -> Manifest:
    """Bring a dataset up to its source. A DataFrame may hold only the new images, so it removes none."""
    root = check_prepare(source, target, options, hints, "pyarrow", overwrite=False, is_update=True)

    def change(old: Manifest, stage: staging.Stage) -> new_versions.Change | None:
        _require_same_options(target, old, options)
        with contextlib.ExitStack() as stack:
            executors, tree, found = _recognised(source, root, hints, stage, stack, master)
            removes = isinstance(source, Location)
            return image_updates.change_of(
                target, old, tree.root, found, stage, options, executors.map, removes=removes
            )

    return updating(target, change)


def updating(target: Location, change: Callable[[Manifest, staging.Stage], new_versions.Change | None]) -> Manifest:
    """Hold a dataset, have `change` write what is new, and commit that."""
    with staging.held_stage(target.resolved()) as (stage, held):
        old = read_manifest(target)
        if manifests.has_former_split(old.format_version):
            raise UsageError(f"{target} is of a release that had no updates. Prepare it once more, at a new path.")
        require_files(target, old)
        new_versions.tidy(target, old)
        if found := change(old, stage):
            return new_versions.commit(target, old, found, stage.dataset, lambda: held.check(now=True))
    say(f"{target} is up to date, at version {old.version}.")
    return old


def _require_same_options(target: Location, old: Manifest, options: Options) -> None:
    stored = old.schema.image
    assert stored is not None
    for name in ("max_side", "exif_orientation"):
        if getattr(options, name) not in (None, getattr(stored, name)):
            raise UsageError(
                f"{target} was prepared with {name}={getattr(stored, name)}, and an update keeps that. "
                "Leave it out, or prepare the dataset anew with --overwrite."
            )


def _recognised(
    source: Location | DataFrame,
    root: Location,
    hints: Hints,
    stage: staging.Stage,
    stack: contextlib.ExitStack,
    master: str | None,
) -> tuple[Executors, Tree, Labelled]:
    from sparkdl_sync.cluster.spark import dataframes
    from sparkdl_sync.cluster.spark.executors import Executors

    if not isinstance(source, Location):
        executors = Executors(stack, master, [stage.work.parent])
        return executors, Tree(root, stage.work, executors.map), dataframes.recognise(source, hints, root, stage.work)
    say(f"Reading {source}.")
    executors = Executors(stack, master, [stage.work.parent, root])
    tree = given.list_source(source, stage.work, executors.map)
    try:
        return executors, tree, layouts.detect(tree, hints)
    except UsageError as error:
        if not tree.images():
            error.add_note("If this is a table with no images, name its label with --label, or with label= in Python.")
        raise


def check_prepare(
    source: Location | DataFrame,
    target: Location,
    options: Options,
    hints: Hints,
    writer: str,
    *,
    overwrite: bool,
    is_update: bool = False,
) -> Location:
    """Make every check that starts no Spark job, and give the source's folder."""
    _check_options(options)
    if hints.layout is not None:
        _require_choice("layout", hints.layout, list(layouts.LAYOUTS))
    _require_choice("writer", writer, ["pyarrow", "petastorm"])
    if writer == "petastorm":
        require_petastorm()
    image_root = locate(hints.image_root or ".")
    if hints.image_root and not image_root.is_dir():
        raise UsageError(f"--image-root {image_root} is not a folder.{image_root.suggestion()}")
    if isinstance(source, Location):
        root, _ = given.resolve(source)
        if source.is_dir() and is_dataset(source):
            raise UsageError(f"{source} is already a dataset. Train on it with --data.")
        # Inside the source, a dataset could be taken for a class the next time.
        require_outside(target, source)
        inputs = given.places_read(source)
    else:
        root = image_root
        inputs = folders_read_by(source) if target.exists() else []
    if hints.image_root:
        inputs.append(image_root)
    if not is_update:
        staging.require_free(target, overwrite=overwrite, inputs=inputs)
    target.require_writable()
    return root


def require_petastorm() -> None:
    """Refuse an environment in which Petastorm's own reader and writer cannot run."""
    pyarrow = metadata.version("pyarrow")
    is_installed = importlib.util.find_spec("petastorm") and importlib.util.find_spec("cv2")
    if not is_installed or int(pyarrow.partition(".")[0]) > _PETASTORMS_LAST_PYARROW:
        raise UsageError(
            f"This needs Petastorm, OpenCV and pyarrow {_PETASTORMS_LAST_PYARROW} (here it is {pyarrow}). "
            'In a new environment, run: pip install ".[petastorm]"'
        )


def _require_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(f"There is no {name} '{value}'.{did_you_mean(value, choices)} Use {', '.join(choices)}.")


def folders_read_by(frame: DataFrame) -> list[Location]:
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
