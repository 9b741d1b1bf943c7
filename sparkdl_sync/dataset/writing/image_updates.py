"""Finds how a source of images differs from its dataset, and writes the difference.

A file is read only if its size or its time is new. A Parquet file that loses a row is written again without it.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.columns.spelling import loose
from sparkdl_sync.console import count, say, some
from sparkdl_sync.dataset.manifest import SKIPPED, Manifest
from sparkdl_sync.dataset.writing import assemble, image_index, new_versions, preparation
from sparkdl_sync.dataset.writing.image_index import Entry
from sparkdl_sync.dataset.writing.images import ShardWriter, hash_of
from sparkdl_sync.dataset.writing.staging import Stage
from sparkdl_sync.errors import UsageError
from sparkdl_sync.images.encode import Storing
from sparkdl_sync.schedule import draws, shards
from sparkdl_sync.sources import other_columns
from sparkdl_sync.sources.index.file import File, read_files
from sparkdl_sync.sources.index.tree import Mapper
from sparkdl_sync.sources.layouts.labels import Labelled
from sparkdl_sync.storage import Location
from sparkdl_sync.text import storable


class _Image(NamedTuple):
    """An image of the source."""

    file: File  # with the dataset's spelling of its label
    hash: str
    split: str | None  # that the source gives it
    group: int  # the key of the id that it stays with, or 0


def change_of(
    dataset: Location,
    old: Manifest,
    root: Location,
    found: Labelled,
    stage: Stage,
    options: preparation.Options,
    mapper: Mapper,
    *,
    removes: bool,
) -> new_versions.Change | None:
    """Write what is new in the stage. Without `removes`, the rows that the source lacks stay."""
    index = image_index.read(dataset, old, mapper)
    kept, new, gone = _compared(_images(old, root, found, index, mapper), index, by_path=removes)
    if not removes:
        gone = []
    elif gone:
        new_versions.require_most_kept(old, len(gone), len(new))
    retired = {(entry.split, entry.file) for entry in gone}
    splits: dict[str, list[File]] = defaultdict(list)
    for image, split in _placed(new, kept, index, gone, options.val_fraction, old.seed):
        splits[split].append(image.file)
    rewritten = [(image, entry) for image, entry in kept if (entry.split, entry.file) in retired]
    for image, entry in rewritten:
        splits[entry.split].append(image.file)
    splits = {name: assemble.shuffled(files, old.seed) for name, files in splits.items()}

    labels = {file.label or "" for files in splits.values() for file in files} - {""}
    unknown = labels - set(old.classes)
    classes = [*old.classes, *filter(unknown.__contains__, found.classes or sorted(labels))]
    column = old.schema.image
    assert column is not None
    storing = Storing(column.exif_orientation, column.max_side, column.is_grey)
    writer = ShardWriter(root, stage.work / "plan", stage.dataset, storing)
    planned = assemble.write_plan(writer.plan, splits, classes, storing, root, new_versions.file_prefix(old))
    writer = replace(writer, least_groups=ceil_div(new_versions.MIXED_ROW_GROUPS, max(1, len(planned))))
    written = preparation.write_shards(planned, writer, mapper)
    skipped = preparation.skipped_among(written, len(kept) + len(new), options.max_skipped)
    if skipped:
        say(f"Skipped {count(len(skipped), 'unreadable image')}: {some([name for name, _ in skipped])}.")
    entries = list(image_index.entries_of(splits, written))
    if not entries and not gone:
        return None

    seen = {entry: entry._replace(size=image.file.size, stamp=float(image.file.stamp)) for image, entry in kept}
    staying = [seen.get(entry, entry) for entry in index if (entry.split, entry.file) not in retired]
    remembered = [entry._replace(file="") for entry in gone if entry.split != "train"]
    names = tuple(map(storable, classes))
    readable = (*(old.class_names or old.classes), *(found.names.get(name, name) for name in names[len(old.classes) :]))
    schema = old.schema.changed(label=Schema.of_images(names).label)
    manifest = replace(old, schema=schema, class_names=None if readable == names else readable, skipped=len(skipped))
    own_files = {image_index.NAME: image_index.encoded([*staying, *remembered, *entries])}
    (dataset / SKIPPED).remove()
    preparation.write_lines(dataset / SKIPPED, ({"id": name, "reason": reason} for name, reason in skipped))
    by_split = {name: own for name in splits if (own := assemble.split_of(written, name, len(names))).rows}
    return new_versions.Change(manifest, by_split, retired, len(entries) - len(rewritten), len(gone), own_files)


def _images(old: Manifest, root: Location, found: Labelled, index: Sequence[Entry], mapper: Mapper) -> list[_Image]:
    sides = dict(found.splits)
    if not sides.get("val") and "test" in sides:
        sides["val"] = sides.pop("test")
    listed = [(file, split if sides.get("val") else None) for split, files in sides.items() for file in files]
    known = {(entry.path, entry.size, entry.stamp): entry.hash for entry in index if entry.stamp}
    # Rows of a table may share a name, and then only their bytes tell them apart.
    paths = Counter(file.path for file, _ in listed)
    hashes = [
        known.get((storable(file.path), file.size, float(file.stamp))) if paths[file.path] == 1 else None
        for file, _ in listed
    ]
    if unknown := [file for (file, _), digits in zip(listed, hashes, strict=True) if digits is None]:
        parts = [unknown[run.start : run.stop] for run in shards.files([file.size for file in unknown])]
        read = mapper("Comparing", "images", functools.partial(_hashes_of, root), parts, len)
        fresh = (digits for part in read for digits in part)
        hashes = [next(fresh) if digits is None else digits for digits in hashes]
    groups = [0] * len(listed)
    if old.group and not sides.get("val"):
        if old.group not in found.other_columns:
            raise UsageError(f"The dataset keeps the images of one {old.group} together, and the source lacks that.")
        groups = other_columns.keys_in([file.others for file, _ in listed], found.other_columns)[old.group].tolist()
    respelt = _as_known(set(found.labels()), old.classes)
    return [
        _Image(
            file._replace(label=respelt[str(file.label)]) if file.label in respelt else file, digits or "", split, group
        )
        for (file, split), digits, group in zip(listed, hashes, groups, strict=True)
    ]


def _hashes_of(root: Location, files: Sequence[File]) -> list[str]:
    hashes = [""] * len(files)
    for number, raw in read_files(files, root):
        hashes[number] = hash_of(raw) if isinstance(raw, bytes) else ""
    return hashes


def _as_known(labels: set[str], classes: Sequence[str]) -> Mapping[str, str]:
    """A class keeps its spelling when another has become the commonest."""
    missing = {loose(name): name for name in classes if name not in labels and len(name) > 1}
    return {label: missing[loose(label)] for label in labels - set(classes) if loose(label) in missing}


def _compared(
    images: Sequence[_Image], index: Sequence[Entry], *, by_path: bool
) -> tuple[list[tuple[_Image, Entry]], list[_Image], list[Entry]]:
    """Give the images that the dataset has, each with its entry; the others; and the entries that are left over."""
    stored = defaultdict(list)
    for entry in index:
        if entry.file:
            stored[entry.path if by_path else "", entry.hash, entry.label].append(entry)
    kept = []
    new = []
    for image in images:
        same = stored.get((storable(image.file.path) if by_path else "", image.hash, storable(image.file.label or "")))
        if same:
            kept.append((image, same.pop()))
        else:
            new.append(image)
    return kept, new, [entry for entries in stored.values() for entry in entries]


def _placed(
    new: Sequence[_Image],
    kept: Sequence[tuple[_Image, Entry]],
    index: Sequence[Entry],
    gone: Sequence[Entry],
    fraction: float,
    seed: int,
) -> list[tuple[_Image, str]]:
    """Choose each new image's split. It follows an image with the same bytes, name or id, if there is one."""
    by_hash = {entry.hash: entry.split for entry in sorted(index, key=lambda entry: entry.split != "train")}
    by_path = {entry.path: entry.split for entry in gone}
    by_group = {image.group: entry.split for image, entry in kept if image.group}
    staying = [entry for entry in set(index) - set(gone) if entry.file]
    trained = {entry.hash for entry in staying if entry.split == "train"}
    trained |= {image.hash for image in new if image.split == "train" and by_hash.get(image.hash) != "val"}
    placed = []
    undecided = defaultdict(list)
    for image in new:
        like = by_hash.get(image.hash) or by_path.get(storable(image.file.path)) or by_group.get(image.group)
        if image.split == "val" and image.hash in trained:
            continue  # A copy of a training image would flatter the metrics.
        if split := "val" if like == "val" else image.split or like:
            placed.append((image, split))
        else:
            undecided[image.group or image.hash].append(image)
    rows = Counter((entry.label, entry.split) for entry in staying)
    rows.update((storable(image.file.label or ""), split) for image, split in placed)
    # Each class is brought towards its fraction. Its first image trains, and its second validates.
    for key in sorted(undecided, key=lambda key: draws.stream_seed(seed, "hold out", key)):
        together = undecided[key]
        label = storable(together[0].file.label or "")
        wanted = max(1, fraction * (rows[label, "train"] + rows[label, "val"] + len(together)))
        split = "val" if rows[label, "train"] and rows[label, "val"] + len(together) / 2 <= wanted else "train"
        rows[label, split] += len(together)
        placed += [(image, split) for image in together]
    return placed
