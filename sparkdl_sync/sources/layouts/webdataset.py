"""WebDataset shards: tars in which KEY.jpg has its class in KEY.cls, or as "label" in KEY.json."""

from __future__ import annotations

import posixpath
from collections import Counter

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.tree import Tree
from sparkdl_sync.sources.layouts.labels import Hints, Labelled, by_split, numbered_by_file, split_in


def recognise(tree: Tree, hints: Hints) -> Labelled | None:
    """Pair the images in shards with their labels, if they have any."""
    # Where a sample has both, .cls comes last and counts.
    marks = sorted(
        (file for file in tree.files if file.label is not None), key=lambda f: f.path.lower().endswith(".cls")
    )
    if not marks:
        return None
    labels = {_key(file): None if file.label == "-1" else file.label for file in marks}
    images = [file for file in tree.images() if not hints.image_column or _field(file) == hints.image_column]
    if not any(_key(file) in labels for file in images):
        return None
    key, most = Counter(map(_key, images)).most_common(1)[0]
    if most > 1:
        fields = sorted(_field(file) for file in images if _key(file) == key)
        raise UsageError(f"The sample {key} has several images: {', '.join(fields)}. Choose one with --image-column.")
    tree.consulted.update(file.path for file in tree.files if file.path.lower().endswith((".cls", ".json")))
    shards = {folder: split_in(folder) for folder in tree.archives}

    def split_of(path: str) -> str | None:
        while path not in shards and path:
            path = posixpath.dirname(path)
        return shards.get(path)

    splits = by_split((split_of(file.path), file._replace(label=labels.get(_key(file)))) for file in images)
    return numbered_by_file(Labelled("WebDataset shards", splits), tree)


def _key(file: File) -> str:
    return file.path[: len(file.path) - len(_field(file)) - 1]


def _field(file: File) -> str:
    return file.name.partition(".")[2]
