"""Lists of paths and labels: one file, or one for each split."""

from __future__ import annotations

import functools
import posixpath
import re
import unicodedata
from collections.abc import Callable, Sequence

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.tree import Tree
from sparkdl_sync.sources.layouts import list_text
from sparkdl_sync.sources.layouts.labels import SPLIT_NAMES, Hints, Labelled, by_split, numbered_by_file, split_in
from sparkdl_sync.sources.layouts.list_text import ListedImage
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.text import decode_text

EXTENSIONS = (".csv", ".tsv", ".txt", ".lst", ".list")
_NO_LABELS = re.compile("licen[cs]e|readme|credit|attribution|copying|authors|notice|submission", re.IGNORECASE)
_MOST_TRIED = 30
_PROBED_ROWS = 12
_SAMPLED_BYTES = 2**17
_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".tif")


def recognise(tree: Tree, hints: Hints, given: File | None = None) -> Labelled | None:
    """Find the images that a source's lists name, if it has any. `given` is the list, where the user named one."""
    texts = [f for f in tree.files if f.path.lower().endswith(EXTENSIONS) and not _NO_LABELS.search(f.name)]
    texts.sort(key=lambda file: (file.path.count("/"), split_in(file.name) is None, file.path))
    finder = _ImageFinder(tree, hints)
    lists = {}
    titles = set()
    ids = {}
    for file in [given] if given else texts[:_MOST_TRIED]:
        try:
            start = _start_of(tree, file)
        except UsageError:
            if given:
                raise
            continue  # A file that is not text is no list.
        form = list_text.format_of(start, hints)
        if form is None or not (given or finder.placing(file, list_text.first_paths(start, form, _PROBED_ROWS))):
            continue
        rows = list_text.rows_of(tree.text(file), form, hints, file.path)
        if any(row.label for row in rows):
            lists[file] = rows
            titles.add(list_text.label_column(form, hints, file.path)[0])
            ids[file] = list(list_text.possible_ids(form, hints, file.path))
    if not lists:
        if given:
            raise UsageError(
                f"{given.path} lists no image with a label. Write one on each line, such as: cats/1.jpg,cat"
            )
        return None
    splits = {file: None if given else split_in(file.path) for file in lists}
    if any(splits.values()):
        lists = {file: rows for file, rows in lists.items() if splits[file]}
    if len({splits[file] for file in lists}) < len(lists):
        names = ", ".join(file.path for file in lists)
        raise UsageError(
            f"{tree.root} has several lists of images: {names}. Give one of them as the source, "
            "or keep one for each split, such as train.csv and val.csv."
        )
    images = [
        (row.split or splits[file], image) for file, rows in lists.items() for row, image in finder.find(file, rows)
    ]
    noun = "lists" if len(lists) > 1 else "list"
    description = f"the {noun} {', '.join(file.path for file in lists)}"
    description += f", with labels in the column {' and '.join(sorted(titles))}"
    # With a list for each split, no image is held out.
    others = ids[next(iter(lists))] if len(lists) == 1 else ()
    return numbered_by_file(Labelled(description, by_split(images), other_columns=others), tree)


def _start_of(tree: Tree, file: File) -> str:
    """Read enough of a file to tell whether it is a list."""
    start = tree.head(file, _SAMPLED_BYTES)
    # The cut must not split a character. It moves two bytes at a time, which is the unit of UTF-16.
    while len(start) < file.size and not start[-1:].isascii():
        start = start[:-2]
    return decode_text(start, file.path)


class _ImageFinder:
    """Finds the images that a list names. Their paths may start at the list's folder, or at one within it."""

    def __init__(self, tree: Tree, hints: Hints) -> None:
        self._tree = tree
        self._hints = hints

    @functools.cached_property
    def _images(self) -> dict[str, File]:
        return {_composed(file.path): file for file in self._tree.images()}

    def find(self, file: File, rows: Sequence[ListedImage]) -> list[tuple[ListedImage, File]]:
        """Pair each distinct row of a list with its image."""
        seen: dict[tuple[str, str | None], ListedImage] = {}
        for row in rows:
            if (first := seen.setdefault((row.path, row.split), row)).label != row.label:
                raise UsageError(f"{file.path} labels {row.path} as both {first.label} and {row.label}. Keep one.")
        rows = list(seen.values())
        place = self.placing(file, [row.path for row in rows[:: ceil_div(len(rows), _PROBED_ROWS)]])
        if place is None:
            raise UsageError(
                f"The images in {file.path}, such as {rows[0].path}, are not in its folder or in one within it. "
                "Say where their paths start with --image-root."
            )
        paths = [place(row.path) for row in rows]
        found = self._look_up(paths)
        absent = File("", 0, fault="No such file or directory")
        return [
            (row, found.get(p, absent)._replace(path=p, label=row.label, others=row.others))
            for row, p in zip(rows, paths, strict=True)
        ]

    def placing(self, file: File, paths: Sequence[str]) -> Callable[[str], str] | None:
        """Find where a list's paths start and what extension they lack. Give the function that completes one."""
        folder = posixpath.dirname(file.path)
        if self._hints.image_root:
            ranks = [[str(locate(self._hints.image_root))]]
        else:
            within = self._folders_within(folder)
            own = [name for name in within if split_in(file.name) and split_in(name) == split_in(file.name)]
            ranks = [[folder], own, [name for name in within if name not in own], [posixpath.join(folder, "..")]]
        suffixes = [""] if any(File(path, 0).is_image for path in paths) else _SUFFIXES
        for starts in ranks:
            hits = {
                (start, suffix): sum(self._exists(_joined(start, suffix, path)) for path in paths)
                for start in starts
                for suffix in suffixes
            }
            best = [key for key, number in hits.items() if number == max(hits.values()) > 0]
            if len({start for start, _ in best}) > 1:
                raise UsageError(
                    f"The images in {file.path} could be in {best[0][0]} or in {best[-1][0]}. Choose with --image-root."
                )
            if best:
                return functools.partial(_joined, *best[0])
        return None

    def _folders_within(self, folder: str) -> list[str]:
        """List the folders of images within a folder, to two levels, as in images/train."""
        top = f"{folder}/" if folder else ""
        names = {posixpath.dirname(path) for path in self._images}
        names = {
            top + "/".join(n.removeprefix(top).split("/")[:depth])
            for n in names
            if n.startswith(top)
            for depth in (1, 2)
        }
        if not names and not self._tree.archives:
            names = {info.name for info in self._tree.root.list() if info.is_dir}
            names |= {f"{name}/{split}" for name in names for split in ("train", "val") if name not in SPLIT_NAMES}
        return sorted(names - {top})

    def _exists(self, path: str) -> bool:
        if _composed(path) in self._images:
            return True
        try:
            return not self._is_listed(path) and self._place(path).exists()
        except (OSError, ValueError, UsageError):
            return False

    def _is_listed(self, path: str) -> bool:
        return bool(self._images) and not _is_absolute(path) and not path.startswith("../")

    def _look_up(self, paths: Sequence[str]) -> dict[str, File]:
        found = {}
        for path in paths:
            if file := self._images.get(_composed(path)):
                found[path] = file._replace(container=str(file.home(self._tree.root)))
        places = {path: self._place(path) for path in paths if path not in found and not self._is_listed(path)}
        files = self._tree.look_up(list(places.values()))
        return found | {path: files[place] for path, place in places.items() if place in files}

    def _place(self, path: str) -> Location:
        if ":/" in path:
            return locate(path)
        root = self._tree.root
        return Location(root.scheme, root.authority, posixpath.normpath(posixpath.join(root.path, path)))


def _joined(start: str, suffix: str, path: str) -> str:
    if _is_absolute(path):
        return path + suffix
    return f"{start}/{path}{suffix}" if ":/" in start else posixpath.normpath(posixpath.join(start, path + suffix))


def _is_absolute(path: str) -> bool:
    return bool(re.match(r"/|[a-z][a-z0-9]+:/", path))


def _composed(path: str) -> str:
    return unicodedata.normalize("NFC", path)
