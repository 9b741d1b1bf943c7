"""What a SOURCE argument names: a folder, a file, or files by a brace pattern."""

from __future__ import annotations

import math
import posixpath
import re
from dataclasses import replace

from braceexpand import braceexpand

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.tree import Mapper, Tree
from sparkdl_sync.storage import Info, Location

MAX_PATTERN_FILES = 1_000_000


def resolve(source: Location) -> tuple[Location, list[File]]:
    """Give a source's folder, and the files in it that are meant. No files means all of it."""
    info = source.info()
    if info is None:
        if "{" not in source.path:
            raise UsageError(f"The source {source} does not exist.{source.suggestion()}")
        return _expanded(source)
    if not info.is_dir:
        return source.parent, [File(source.name, info.size, info.modified)]
    return source, []


def list_source(source: Location, work: Location, mapper: Mapper) -> Tree:
    """List the files that a source names, or all that are in its folder."""
    root, files = resolve(source)
    tree = Tree(root, work, mapper)
    tree.chosen = files
    tree.files += files
    if not files:
        tree.walk()
    return tree


def places_read(source: Location) -> list[Location]:
    """Give a source, and the files that it names if it is a pattern."""
    root, files = resolve(source)
    return [source, *(root / file.path for file in files)]


def _expanded(pattern: Location) -> tuple[Location, list[File]]:
    root = replace(pattern, path=posixpath.dirname(pattern.path.partition("{")[0]))
    counts = [abs(int(b) - int(a)) + 1 for a, b in re.findall(r"(-?\d+)\.\.(-?\d+)", pattern.path)]
    counts += [group.count(",") + 1 for group in pattern.path.split("{")[1:]]
    if math.prod(counts) > MAX_PATTERN_FILES or pattern.path.count("{") > 8:
        raise UsageError(f"{pattern} is past the limits of {MAX_PATTERN_FILES:,} files and 8 braces. Give the folder.")
    try:
        paths = list(dict.fromkeys(braceexpand(posixpath.relpath(pattern.path, root.path))))
    except ValueError:
        raise UsageError(f"The source {pattern} does not exist, and as a pattern it has unmatched braces.") from None
    listings: dict[str, dict[str, Info]] = {}
    files = []
    for path in paths:
        folder, name = posixpath.split(path)
        if folder not in listings:
            listings[folder] = {info.name: info for info in (root / folder).list() if not info.is_dir}
        if (info := listings[folder].get(name)) is None:
            raise UsageError(f"The pattern names {root / path}, and there is no such file. Check its range.")
        files.append(File(path, info.size, info.modified))
    return root, files
