"""The layouts that `prepare` reads, one module each, and how a source's is told."""

from __future__ import annotations

import posixpath
from collections.abc import Callable

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index import archives
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.tree import Tree
from sparkdl_sync.sources.layouts import cifar, folders, idx, imagenet, lists, parquet, tiny_imagenet, webdataset
from sparkdl_sync.sources.layouts.labels import SPLIT_NAMES, Hints, Labelled

# The first that recognises a source reads it, so the more particular come first.
LAYOUTS: dict[str, Callable[[Tree, Hints], Labelled | None]] = {
    "webdataset": webdataset.recognise,
    "tiny-imagenet": tiny_imagenet.recognise,
    "imagenet": imagenet.recognise,
    "idx": idx.recognise,
    "cifar": cifar.recognise,
    "parquet": parquet.recognise,
    "list": lists.recognise,
    "folders": folders.recognise,
}
_ANY_LAYOUT = "a known layout: it has no class folders, and no labels"
_EXPECTED = (
    "Give class folders (CLASS/IMAGE or train/CLASS/IMAGE), a zip or tar of them, a list of paths and labels, "
    "ImageNet's download, Parquet, WebDataset shards, or CIFAR's or IDX files."
)


def detect(tree: Tree, hints: Hints) -> Labelled:
    """Tell the layout of a source that has been listed, and find its images."""
    chosen = tree.chosen
    if chosen:
        # Only the names of classes are taken from beside them.
        beside = [info for info in tree.root.list() if info.name in ("classes.txt", "synset_words.txt", "synsets.txt")]
        tree.files += [File(info.name, info.size, info.modified) for info in beside if info.name != chosen[0].path]
    if len(chosen) == 1 and chosen[0].path.lower().endswith(lists.EXTENSIONS):
        found = lists.recognise(tree, hints, chosen[0])
    else:
        open_archives(tree)
        found = _recognise(tree, hints)
    if found is None:
        where = tree.root / chosen[0].path if chosen else tree.root
        seen = ", ".join(sorted(file.path for file in tree.files)[:4]) or "nothing"
        if len(tree.files) > 4:
            seen += ", …"
        kind = f"the layout {hints.layout}" if hints.layout else _ANY_LAYOUT
        raise UsageError(f"{where} does not have {kind}. It holds {seen}\n{_EXPECTED}")
    return found


def _recognise(tree: Tree, hints: Hints) -> Labelled | None:
    if hints.layout:
        return LAYOUTS[hints.layout](tree, hints)
    for name, recognise in LAYOUTS.items():
        found = _list_or_folders(tree, hints) if name == "list" else recognise(tree, hints)
        if found is not None:
            return found
    return None


def _list_or_folders(tree: Tree, hints: Hints) -> Labelled | None:
    """Choose between a list and class folders. It may repeat them, pick from them, overrule them, or be no list."""
    try:
        foldered = folders.recognise(tree, hints)
    except UsageError:
        foldered = None
    if foldered is None or len(foldered.labels()) < 2 or hints.label_column:
        return lists.recognise(tree, hints)
    try:
        listed = lists.recognise(tree, hints)
    except UsageError as error:
        raise UsageError(f"{error} If the folders are the classes, add --layout folders instead.") from None
    # Captions, sizes and checksums are mostly different from one another, and classes are not.
    if listed is None or len(listed.labels()) > max(20, len(listed.files()) / 2):
        return foldered
    by_folder = {file.path: file.label for file in foldered.files()}
    pairs = {(by_folder.get(file.path), file.label) for file in listed.files() if not file.fault}
    if len(pairs) == len({pair[0] for pair in pairs}) == len({pair[1] for pair in pairs}):
        whole = len(listed.files()) == len(by_folder)
        if whole or len(listed.splits) > 1:
            return foldered if whole and listed.splits.keys() <= foldered.splits.keys() else listed
    raise UsageError(
        f"{tree.root} has both class folders and {listed.description}, and they differ in their images or labels. "
        "Choose with --layout folders or --layout list."
    )


def open_archives(tree: Tree) -> None:
    """Open archives, unless they are strays among unpacked images or have been unpacked beside themselves."""
    for depth in range(archives.MAX_NESTING + 1):
        packed = [file for file in tree.files if archives.is_archive(file) and not imagenet.is_other_task(file)]
        if not packed:
            return
        unpacked = {posixpath.dirname(file.path) for file in tree.files if not file.path.endswith("/")}
        unpacked |= {
            "/".join(folder.split("/")[:end]) for folder in unpacked for end in range(1, folder.count("/") + 1)
        }
        has_images = any(file.is_image and "/" in file.path for file in tree.files) or bool(parquet.data_files(tree))
        chosen = [
            file for file in packed if imagenet.folder_of(file) not in unpacked and (not has_images or _is_part(file))
        ]
        if not chosen:
            return
        if depth == archives.MAX_NESTING:
            raise UsageError(f"{chosen[0].path} is in archives more than {depth} deep, which is the limit. Unpack it.")
        tree.unpack(chosen, (lambda _: "") if len(tree.chosen) == 1 and not depth else imagenet.folder_of)


def _is_part(archive: File) -> bool:
    return imagenet.is_part(archive) or posixpath.basename(archives.folder_of(archive)).lower() in SPLIT_NAMES
