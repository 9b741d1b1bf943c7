"""Holds out a part of each class of images, by their content. Neither a name nor a folder has a say."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparkdl_sync.columns import hashing
from sparkdl_sync.dataset.writing import groups, repeats
from sparkdl_sync.schedule import shards
from sparkdl_sync.schedule.draws import splitmix
from sparkdl_sync.sources.index.file import File, read_files
from sparkdl_sync.sources.other_columns import NO_KEY
from sparkdl_sync.storage import Location

OTHERWISE = "a column called split"


class HeldOut(NamedTuple):
    flags: Sequence[bool]
    group: str | None = None  # the column whose rows were kept together


def content_hashes(root: Location, files: Sequence[File]) -> hashing.Hashes:
    """Read some images. Those that cannot be read go by their names."""
    hashes = np.zeros(len(files), np.uint64)
    for index, raw in read_files(files, root):
        hashes[index] = hashing.of_bytes(raw if isinstance(raw, bytes) else ascii(files[index].path).encode())
    return hashes


def by_content(
    contents: hashing.Hashes, labels: Sequence[str], others: Mapping[str, hashing.Hashes], fraction: float, seed: int
) -> HeldOut:
    """Keep an image's copies together, and the images of an id among the keys of the `others` of a table's columns."""
    of_labels = hashing.hashes_of(pa.array(map(ascii, labels), pa.string()))
    samples = {name: groups.Sample.of(keys, of_labels, contents) for name, keys in others.items()}
    if group := groups.find_id(samples, (), len(set(labels))):
        is_held = groups.held_out(np.where(others[group] == NO_KEY, contents, others[group]), labels, fraction, seed)
        # Two ids may share an image.
        return HeldOut((is_held & ~np.isin(contents, contents[~is_held])).tolist(), group)
    if repeats.Copies(len(contents), len(np.unique(contents))).are_patterns(repeats.FEW_IMAGES):
        contents = splitmix(contents, np.arange(len(contents)))
    return HeldOut(groups.held_out(contents, labels, fraction, seed).tolist())


def by_names(names: Sequence[str], labels: Sequence[str], fraction: float, seed: int) -> HeldOut:
    """Hold out the images that a run of an earlier release began with."""
    return HeldOut(shards.held_out(names, labels, fraction, seed))
