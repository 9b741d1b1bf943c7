"""One folder, or one archive, for each class, with or without split folders above them."""

from __future__ import annotations

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.tree import Tree
from sparkdl_sync.sources.layouts.labels import (
    SPLIT_NAMES,
    WORDNET_ID,
    Hints,
    Labelled,
    split_in,
    with_usual_spellings,
)


def recognise(tree: Tree, hints: Hints) -> Labelled | None:
    """Label images by their folders, if they are in any."""
    images = [file for file in tree.images() if "/" in file.path]
    if not images:
        return None
    top = _top(images)
    under = _grouped(images, top)
    splits = _split_folders(tree, top, under)
    inside = f" in {top}" if top else ""
    if not splits:
        if hints.layout is None:
            _refuse_shards(tree, top, sorted(under))
        found = Labelled(f"class folders{inside}", {"train": _labelled(under)}, empty=_empty(tree, top, under))
        return with_usual_spellings(found)
    classes = {split: _grouped(under[name], f"{top}{name}/") for split, name in splits.items()}
    empty = [folder for split, name in splits.items() for folder in _empty(tree, f"{top}{name}/", classes[split])]
    description = f"class folders{inside} under {', '.join(f'{name}/' for name in splits.values())}"
    found = Labelled(description, {split: _labelled(groups) for split, groups in classes.items()}, empty=empty)
    return with_usual_spellings(found)


def _top(images: Sequence[File]) -> str:
    """Find where the class or split folders are: below any folders that only wrap them."""
    parts = posixpath.commonprefix([file.path for file in images]).split("/")[:-1]
    for depth, part in enumerate(parts):
        if part.lower() in SPLIT_NAMES:
            return "".join(f"{name}/" for name in parts[:depth])
    loose = sum(file.path.count("/") == len(parts) for file in images)
    if 2 * loose > len(images):
        parts = parts[:-1]  # The last folder holds images itself, so it is the only class.
    return "".join(f"{name}/" for name in parts)


def _grouped(images: Sequence[File], top: str) -> dict[str, list[File]]:
    groups = defaultdict(list)
    for file in images:
        folder, slash, _ = file.path[len(top) :].partition("/")
        if slash:
            groups[folder].append(file)
    return dict(groups)


def _labelled(groups: Mapping[str, Sequence[File]]) -> list[File]:
    # macOS stores an accent as a character of its own, so one class can be spelt in two ways.
    labels = {folder: unicodedata.normalize("NFC", folder) for folder in groups}
    return [file._replace(label=labels[folder]) for folder, files in groups.items() for file in files]


def _split_folders(tree: Tree, top: str, under: Mapping[str, Sequence[File]]) -> dict[str, str]:
    """Give each split's folder. There are none if the folders are classes, as "train" can be beside "bus"."""
    root = f"{tree.root}/{top}".rstrip("/")
    named = sorted(name for name in under if name.lower() in SPLIT_NAMES)
    if _are_classes(named, under, top):
        return {}
    splits: dict[str, str] = {}
    for name in named:
        if _holds_classes(under[name], f"{top}{name}/"):
            split = SPLIT_NAMES[name.lower()]
            if splits.setdefault(split, name) != name:
                raise UsageError(f"{root} has {splits[split]} and {name}, which are both {split} splits. Keep one.")
    if "train" not in splits:
        if splits or len(named) == len(under):
            raise UsageError(
                f"{root} has split folders ({', '.join(named)}), but no train folder with a folder for each "
                "class in it. Arrange the images as train/CLASS/IMAGE, or add a list of their labels."
            )
        return {}
    for name in named:
        if SPLIT_NAMES[name.lower()] == "val" and name not in splits.values():
            raise UsageError(
                f"{root}/{name} has no class folders, so its images have no labels. Arrange them as "
                f"{name}/CLASS/IMAGE, or give {root}/{splits['train']} as the source to hold out a part of it."
            )
    return {split: splits[split] for split in ("train", "val", "test") if split in splits}


def _are_classes(named: Sequence[str], under: Mapping[str, Sequence[File]], top: str) -> bool:
    """Tell whether folders that are named like splits are classes, even if their images are in folders within them."""
    if {"valid", "invalid"} <= {name.lower() for name in under}:
        return True
    nested = [name for name in named if _holds_classes(under[name], f"{top}{name}/")]
    if not nested:
        return False
    # Another split has the same folders within it, and another class has its own.
    within = {folder for name in nested for folder in _grouped(under[name], f"{top}{name}/")}
    peers = [
        name
        for name, images in under.items()
        if split_in(name) is None
        and _holds_classes(images, f"{top}{name}/")
        and within.isdisjoint(_grouped(images, f"{top}{name}/"))
    ]
    return len(peers) > len(named)


def _holds_classes(images: Sequence[File], top: str) -> bool:
    groups = _grouped(images, top)
    # A lone images/ folder is how unlabelled splits are commonly shipped.
    return list(groups) != ["images"] and 2 * sum(map(len, groups.values())) > len(images)


def _empty(tree: Tree, top: str, used: Mapping[str, object]) -> list[str]:
    folders = {file.path for file in tree.files if file.path.endswith("/") and file.path.startswith(top)}
    return sorted(
        path[:-1] for path in folders if path.count("/") == top.count("/") + 1 and path[len(top) : -1] not in used
    )


def _refuse_shards(tree: Tree, top: str, classes: Sequence[str]) -> None:
    stems = {re.sub(r"[0-9]+", "0", name) for name in classes}
    packed = all(f"{top}{name}" in tree.archives for name in classes)
    if packed and len(stems) == 1 and re.search(r"[0-9]{3}", classes[0]) and not WORDNET_ID.fullmatch(classes[0]):
        raise UsageError(
            f"The archives of {tree.root} are numbered like shards ({classes[0]}), but hold no .cls labels. "
            "If each archive is a class, add --layout folders."
        )
