"""Lists folders."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index.file import File, is_hidden
from sparkdl_sync.storage import Location

MAX_DEPTH = 32


class Folder(NamedTuple):
    """A folder to list, and the real paths of those above it."""

    path: str  # empty, or ending in a slash
    above: tuple[str, ...] = ()  # without symbolic links


def list_folder(root: Location, folder: Folder) -> tuple[list[File], list[Folder]]:
    """Give a folder's files and its subfolders, without the hidden ones."""
    place = root / folder.path.rstrip("/") if folder.path else root
    real = f"{place.resolved().path.rstrip('/')}/"
    if any(ancestor.startswith(real) for ancestor in folder.above):
        return [], []  # A symbolic link that leads back up.
    if len(folder.above) > MAX_DEPTH:
        raise UsageError(f"{place} is nested more than {MAX_DEPTH} folders deep. Move its images up.")
    files = [File(folder.path, 0)] if folder.path else []
    folders = []
    for info in place.list():
        if is_hidden(info.name) or info.name == "lost+found":
            continue
        if info.is_dir:
            folders.append(Folder(f"{folder.path}{info.name}/", (*folder.above, real)))
        else:
            files.append(File(folder.path + info.name, info.size, info.modified))
    return files, folders


def walk(root: Location, folder: Folder) -> Iterator[File]:
    """Yield every file within a folder, at any depth."""
    # Folders that link to one another many times over would otherwise take for ever.
    seen = set()
    waiting = [folder]
    while waiting:
        folder = waiting.pop()
        if (real := (root / folder.path).resolved()) not in seen:
            seen.add(real)
            files, folders = list_folder(root, folder)
            waiting += reversed(folders)
            yield from files
