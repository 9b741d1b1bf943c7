"""Tiny ImageNet: train/CLASS/images/, and val/images/ with val_annotations.txt."""

from __future__ import annotations

import re

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index.tree import Tree
from sparkdl_sync.sources.layouts import kaggle
from sparkdl_sync.sources.layouts.labels import Hints, Labelled

_ANNOTATIONS = "val/val_annotations.txt"


def recognise(tree: Tree, hints: Hints) -> Labelled | None:
    """Find Tiny ImageNet's images and labels, if the source has its annotations."""
    annotations = next((file for file in tree.named("val_annotations.txt") if file.path.endswith(_ANNOTATIONS)), None)
    if annotations is None:
        return None
    top = annotations.path.removesuffix(_ANNOTATIONS)
    rows = (re.split(r"[\s,;]+", line.strip()) for line in tree.text(annotations).splitlines())
    labels = {row[0]: row[1] for row in rows if len(row) > 1}
    train = []
    val = []
    for file in tree.images():
        split, *rest = file.path.removeprefix(top).split("/")
        if split == "train" and len(rest) > 1:
            train.append(file._replace(label=rest[0]))
        elif split == "val":
            if file.name not in labels:
                raise UsageError(f"{annotations.path} has no label for {file.path}. Download it again.")
            val.append(file._replace(label=labels[file.name]))
    return Labelled("Tiny ImageNet", {"train": train, "val": val}, names=kaggle.names(tree))
