"""The steps of `prepare` after a source is recognised. A mapper says where the heavy ones run."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from sparkdl_sync.columns.classes import MAX_CLASSES
from sparkdl_sync.console import count, say, some
from sparkdl_sync.dataset.manifest import DUPLICATES, SKIPPED, Manifest
from sparkdl_sync.dataset.petastorm_metadata import common_metadata
from sparkdl_sync.dataset.writing import assemble, class_warnings, groups, image_index, image_split
from sparkdl_sync.dataset.writing.images import Shard, ShardWriter, WrittenShard, is_mostly_grey
from sparkdl_sync.dataset.writing.staging import Stage
from sparkdl_sync.errors import UsageError
from sparkdl_sync.images.encode import Storing
from sparkdl_sync.schedule import shards
from sparkdl_sync.sources import other_columns
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.tree import Mapper, Tree
from sparkdl_sync.sources.layouts.labels import Labelled
from sparkdl_sync.storage import Location
from sparkdl_sync.text import storable

_GREY_SAMPLE = 31
_EXAMPLES = 10
# Published validation splits have a few training images, and stay whole so that results can be compared.
_TOLERATED_COPIES = 10
_TOLERATED_SHARE = 0.01
# Given a split's folder and its images' shape, a block after which the folder has Petastorm's metadata.
Materializer = Callable[[Location, tuple[int | None, ...]], AbstractContextManager[object]]


@dataclass(frozen=True)
class Options:
    """The choices that decide a dataset's content. `sparkdl_sync.prepare` describes each."""

    seed: int = 0
    val_fraction: float = 0.1
    max_skipped: float | None = None
    max_side: int | None = None
    exif_orientation: bool | None = None
    former_split: bool = False  # to make again the dataset that a run of an earlier release began with


def write_dataset(
    tree: Tree,
    found: Labelled,
    stage: Stage,
    options: Options,
    mapper: Mapper,
    materializer: Materializer | None = None,
) -> Manifest:
    """Write the images that were found as a dataset in the stage, and say what was left out or looks wrong."""
    classes = found.classes or sorted(found.labels())
    _report_source(tree, found, classes)
    splits, group = _final_splits(tree.root, found, options, mapper)
    sample = [splits["train"][:_GREY_SAMPLE]]
    (is_grey,) = mapper("Sampling", "parts", functools.partial(is_mostly_grey, tree.root), sample, lambda _: 1)
    upright = found.exif_orientation if options.exif_orientation is None else options.exif_orientation
    storing = Storing(upright, options.max_side, is_grey)
    writer = ShardWriter(tree.root, stage.work / "plan", stage.dataset, storing)
    shape = (None, None) if is_grey else (None, None, 3)
    with contextlib.ExitStack() as blocks:
        if materializer:
            for name in splits:
                blocks.enter_context(materializer(stage.dataset / name, shape))
        written = write_shards(assemble.write_plan(writer.plan, splits, classes, storing, tree.root), writer, mapper)
        skipped = skipped_among(written, sum(map(len, splits.values())), options.max_skipped)
        duplicates = assemble.duplicates(splits, written)
        validating = splits["val"] if options.former_split else _without_copies(splits["val"], duplicates)
        if are_left_out := len(validating) < len(splits["val"]):
            splits["val"] = validating
            written = write_shards(
                assemble.write_plan(writer.plan, splits, classes, storing, tree.root), writer, mapper
            )
        manifest = assemble.build_manifest(written, found, classes, storing, options.seed, len(duplicates), group)
        _clear_others(stage.dataset, manifest)
    if not materializer:
        for name, split in manifest.splits.items():
            (stage.dataset / name / "_common_metadata").write(common_metadata(split, manifest.schema))
    write_lines(stage.dataset / SKIPPED, ({"id": name, "reason": reason} for name, reason in skipped))
    write_lines(stage.dataset / DUPLICATES, ({"val": val, "train": train} for val, train in duplicates))
    (manifest.own_folder(stage.dataset) / image_index.NAME).write(
        image_index.encoded(image_index.entries_of(splits, written))
    )
    manifest.write(stage.dataset)
    _report_rows(manifest, written, skipped)
    _report_duplicates(duplicates, are_left_out=are_left_out)
    return manifest


def _final_splits(
    root: Location, found: Labelled, options: Options, mapper: Mapper
) -> tuple[dict[str, list[File]], str | None]:
    """Shuffle each split, and make sure that one validates. Also give the column whose rows were kept together."""
    splits = {name: assemble.shuffled(files, options.seed) for name, files in found.splits.items()}
    group = None
    if not splits.get("val") and "test" in splits:
        say("There is no validation split, so the test split validates.")
        splits["val"] = splits.pop("test")
    elif not splits.get("val"):
        say(f"There is no validation split, so {options.val_fraction * 100:g}% of each class is held out.")
        is_held, group = _held_out(root, splits["train"], found.other_columns, options, mapper)
        splits["val"] = list(itertools.compress(splits["train"], is_held))
        splits["train"] = [file for file, held in zip(splits["train"], is_held, strict=True) if not held]
    if group:
        say(groups.announcement(group, image_split.OTHERWISE))
    return {name: splits[name] for name in ("train", "val", "test") if name in splits}, group


def _held_out(
    root: Location, files: Sequence[File], columns: Sequence[str], options: Options, mapper: Mapper
) -> image_split.HeldOut:
    labels = [file.label or "" for file in files]
    if options.former_split:
        return image_split.by_names([file.path for file in files], labels, options.val_fraction, options.seed)
    parts = [files[run.start : run.stop] for run in shards.files([file.size for file in files])]
    hashes = mapper("Comparing", "images", functools.partial(image_split.content_hashes, root), parts, len)
    others = other_columns.keys_in([file.others for file in files], columns)
    return image_split.by_content(np.concatenate(hashes), labels, others, options.val_fraction, options.seed)


def _without_copies(validating: list[File], duplicates: Sequence[tuple[str, str]]) -> list[File]:
    """Leave out the copies of training images, unless they are few, or all there is and so meant."""
    if len({train for _, train in duplicates}) <= max(_TOLERATED_COPIES, _TOLERATED_SHARE * len(validating)):
        return validating
    copies = {val for val, _ in duplicates}
    return [file for file in validating if storable(file.path) not in copies] or validating


def write_shards(planned: Sequence[Shard], writer: ShardWriter, mapper: Mapper) -> list[WrittenShard]:
    with ThreadPoolExecutor(16) as pool:
        written = dict(zip(planned, pool.map(writer.earlier, planned), strict=True))
    left = [shard for shard in planned if written[shard] is None]
    if len(left) < len(planned):
        say(f"Resuming: {len(planned) - len(left):,} of {count(len(planned), 'file')} are written already.")
    if left:
        written |= zip(left, mapper("Writing", "images", writer, left, lambda shard: shard.rows), strict=True)
    return [shard for shard in written.values() if shard is not None]


def skipped_among(written: Sequence[WrittenShard], images: int, max_skipped: float | None) -> list[tuple[str, str]]:
    skipped = sorted(pair for shard in written for pair in shard.skipped)
    if len(skipped) > (allowed := assemble.allowed_skips(images, max_skipped)):
        raise UsageError(
            f"{len(skipped):,} of {count(images, 'image')} cannot be read, and {allowed:,} may be skipped:"
            f"{_examples(skipped)}\nRepair or remove them, or allow more with --max-skipped. Nothing was written."
        )
    return skipped


def _clear_others(dataset: Location, manifest: Manifest) -> None:
    """Remove what an interrupted `prepare` of another source, or a killed task, may have left."""
    for entry in dataset.list():
        if entry.name not in manifest.splits:
            (dataset / entry.name).remove()
            continue
        wanted = {file.name for file in manifest.splits[entry.name].files}
        for file in (dataset / entry.name).list():
            if file.name not in wanted:
                (dataset / entry.name / file.name).remove()


def write_lines(file: Location, records: Iterable[dict[str, str]]) -> None:
    if text := "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records):
        file.write(text.encode())


def _report_source(tree: Tree, found: Labelled, classes: Sequence[str]) -> None:
    train_first = sorted(found.splits.items(), key=lambda pair: pair[0] != "train")
    sizes = ", ".join(f"{len(files):,} {name}" for name, files in train_first if files)
    say(f"Found {found.description}: {sizes or 'no'} images in {count(len(classes), 'class', 'classes')}.")
    if not found.splits.get("train"):
        raise UsageError("The source has no labelled training images. Give one that includes its training split.")
    if len(classes) > MAX_CLASSES:
        raise UsageError(f"There are {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. Check --label-column.")
    used = tree.consulted.union(file.path for file in found.files())
    unused = [file for file in tree.files if file.path not in used and not file.path.endswith("/")]
    if images := [file.path for file in unused if file.is_image]:
        say(f"Left out {count(len(images), 'image')} with no label: {some(images)}.")
    if others := [file.path for file in unused if not file.is_image]:
        say(f"Left out {count(len(others), 'other file')}: {some(others)}.")
    if found.empty:
        say(f"Warning: {count(len(found.empty), 'class folder is', 'class folders are')} empty: {some(found.empty)}.")
    class_warnings.warn_of_spellings(classes, found.respelt)
    class_warnings.warn_of_combinations(classes)


def _report_rows(manifest: Manifest, written: Sequence[WrittenShard], skipped: Sequence[tuple[str, str]]) -> None:
    converted = sum(shard.converted for shard in written)
    if converted and manifest.schema.image and manifest.schema.image.max_side:
        say(f"Stored {count(converted, 'image')} scaled down, or as plain RGB.")
    elif converted:
        say(f"Stored {count(converted, 'image')} as plain RGB in PNG, so that Petastorm reads them.")
    if skipped:
        say(f"Skipped {count(len(skipped), 'unreadable image')}, listed in {SKIPPED}:{_examples(skipped)}")
    rows = zip(manifest.classes, manifest.splits["train"].class_rows, strict=True)
    if untrained := [name for name, number in rows if not number]:
        say(f"Warning: no training images for {count(len(untrained), 'class', 'classes')}: {some(untrained)}.")
    if len(manifest.classes) == 1:
        say(f"Warning: the only class is {manifest.classes[0]}.")


def _report_duplicates(duplicates: Sequence[tuple[str, str]], *, are_left_out: bool) -> None:
    if duplicates:
        subject = count(len(duplicates), "validation image is", "validation images are")
        outcome = "and left out" if are_left_out else "which flatters the accuracy"
        say(
            f"{subject} identical to a training image, {outcome}. "
            f"{DUPLICATES} lists them; the first is {' and '.join(duplicates[0])}."
        )


def _examples(skipped: Sequence[tuple[str, str]]) -> str:
    lines = [f"\n  {name}: {reason}" for name, reason in skipped[:_EXAMPLES]]
    return "".join(lines) + (f"\n  and {len(skipped) - len(lines):,} more" if len(skipped) > len(lines) else "")
