"""Kaggle's files for ImageNet. Its train_cls.txt is never read: the number there counts rows, and is no label."""

from __future__ import annotations

import re

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index.tree import Tree
from sparkdl_sync.sources.layouts.labels import WORDNET_ID

NAME = "LOC_val_solution.csv"


def is_there(tree: Tree) -> bool:
    """Tell whether the source has Kaggle's validation labels."""
    return bool(tree.named(NAME))


def validation_labels(tree: Tree) -> dict[int, str]:
    """Give each validation image's class by the image's number. A row repeats its class for each box."""
    labels = {}
    for line in tree.text(tree.named(NAME)[0]).splitlines():
        if image := re.search(r"ILSVRC2012_val_(\d{8})", line):
            classes = set(WORDNET_ID.findall(line))
            if len(classes) != 1:
                raise UsageError(f"{NAME} gives {len(classes)} classes for {image[0]}, not one. Download it again.")
            labels[int(image[1])] = classes.pop()
    return labels


def names(tree: Tree) -> dict[str, str]:
    """Give each class's readable name from Kaggle's list, or Caffe's or Tiny ImageNet's, which have the same form."""
    files = tree.named("LOC_synset_mapping.txt", "synset_words.txt", "words.txt")
    pairs = (re.match(r"\s*(n\d{8})\s+(.*\S)", line) for file in files[:1] for line in tree.text(file).splitlines())
    return {pair[1]: pair[2] for pair in pairs if pair}
