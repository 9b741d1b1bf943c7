"""The driver's list of a source's files. Executors do the long listings, and open whatever holds images."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import posixpath
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index import archives
from sparkdl_sync.sources.index.file import WHOLE, File, is_hidden, opened
from sparkdl_sync.sources.index.spool import Spool
from sparkdl_sync.storage import Location
from sparkdl_sync.text import decode_text

T = TypeVar("T")
R = TypeVar("R")
# A module's function, or a partial of one whose arguments have a stable repr. It gives what a file holds.
Opener = Callable[[File, BinaryIO, Spool], Iterator[File]]
MAX_TEXT_BYTES = 2**30
# The driver lists a level of folders itself if it has fewer than this.
_FEW_FOLDERS = 32
MAX_DEPTH = 32


class Mapper(Protocol):
    """Calls a function on each item, somewhere, and gives the results in order."""

    def __call__(
        self, title: str, unit: str, function: Callable[[T], R], items: Sequence[T], weight: Callable[[T], int]
    ) -> list[R]: ...


class Listing:
    """The files under a root, and the reading of small ones on the driver."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self.files: list[File] = []
        self.consulted: set[str] = set()  # the files that were of use, and so are not reported as left out
        self.archives: set[str] = set()  # the folders that are really archives
        self.chosen: list[File] = []  # the files that the source names, where it is not all of the root

    def images(self) -> list[File]:
        """Give the files that are named like images."""
        return [file for file in self.files if file.is_image]

    def named(self, *names: str) -> list[File]:
        """Find files by name, in any letter case. The least deep come first."""
        wanted = tuple(name.lower() for name in names)
        found = [file for file in self.files if file.path.lower().endswith(wanted) and file.name.lower() in wanted]
        return sorted(found, key=lambda file: (file.path.count("/"), wanted.index(file.name.lower()), file.path))

    def read(self, file: File, limit: int = MAX_TEXT_BYTES) -> bytes:
        """Read a file of labels. Images are read on executors."""
        if file.size > limit:
            raise UsageError(f"{file.path} has {file.size:,} bytes, past the limit of {limit:,} for such a file.")
        self.consulted.add(file.path)
        return self.head(file, file.size)

    def head(self, file: File, size: int) -> bytes:
        """Read the first bytes of a file."""
        with opened(file, self.root) as stream:
            return stream.read(size)

    def text(self, file: File) -> str:
        """Read a file of text."""
        return decode_text(self.read(file), file.path)


class Tree(Listing):
    """A listing that fills itself through executors, which leave what they find in the folder `work`."""

    def __init__(self, root: Location, work: Location, mapper: Mapper) -> None:
        super().__init__(root)
        self._work = work
        self._mapper = mapper

    def walk(self) -> None:
        """List every file under the root."""
        level = [Folder("")]
        while 0 < len(level) < _FEW_FOLDERS:
            listings = [list_folder(self.root, folder) for folder in level]
            self.files += [file for files, _ in listings for file in files]
            level = [folder for _, folders in listings for folder in folders]
        # A few folders to a task, because each task leaves a file.
        shares = [level[start::256] for start in range(min(256, len(level)))]
        tasks = [(self._work / uuid.uuid4().hex, functools.partial(_walk_all, self.root, share)) for share in shares]
        self.files += [file for files in self._run("Listing", tasks) for file in files]

    def look_up(self, places: Sequence[Location]) -> dict[Location, File]:
        """Give those of some files that exist, wherever they are. It costs a listing for each of their folders."""

        def listing(folder: Location) -> dict[Location, File]:
            infos = folder.list() if folder.is_dir() else []
            named = ((folder / info.name, info) for info in infos if not info.is_dir)
            return {place: File("", info.size, info.modified, str(place)) for place, info in named}

        wanted = set(places)
        with ThreadPoolExecutor(16) as pool:
            listings = pool.map(listing, {place.parent for place in wanted})
            return {place: file for found in listings for place, file in found.items() if place in wanted}

    def open_all(self, files: Sequence[File], opener: Opener) -> list[list[File]]:
        """Give what each file holds. A task that an interrupted `prepare` finished is not run again."""
        self.consulted.update(file.path for file in files)
        tasks = []
        for file in files:
            identity = re.sub(r" at 0x\w+", "", ascii((opener, str(self.root), file)))
            folder = self._work / hashlib.sha256(identity.encode()).hexdigest()[:24]
            tasks.append((folder, functools.partial(_open, self.root, file, opener)))
        return self._run("Indexing", tasks)

    def unpack(self, chosen: Sequence[File], folder_of: Callable[[File], str] = archives.folder_of) -> None:
        """Put each archive's members in its place."""
        gone = set(chosen)
        self.files = [file for file in self.files if file not in gone]
        for archive, members in zip(chosen, self.open_all(chosen, archives.members), strict=True):
            folder = folder_of(archive)
            self.archives.add(folder)
            prefix = f"{folder}/" if folder else ""
            # train.zip usually holds a folder called train, which is not repeated.
            top = f"{posixpath.basename(folder)}/"
            if all(member.path.startswith(top) for member in members):
                prefix = prefix.removesuffix(top)
            # A tar that was added to can hold a name twice, and the last counts.
            latest = {member.path: member for member in members}
            self.files += [member._replace(path=prefix + path) for path, member in latest.items()]
            if folder:
                self.files.append(File(f"{folder}/", 0))

    def _run(self, title: str, tasks: Sequence[tuple[Location, Callable[[Spool], Iterable[File]]]]) -> list[list[File]]:
        if tasks:
            self._mapper(title, "parts", _record, tasks, lambda _: 1)
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda task: Spool(task[0]).recorded(), tasks))


def _record(task: tuple[Location, Callable[[Spool], Iterable[File]]]) -> None:
    folder, find_files = task
    spool = Spool(folder)
    if not spool.is_recorded():
        spool.record(find_files(spool))


def _walk_all(root: Location, folders: Sequence[Folder], _: Spool) -> Iterator[File]:
    for folder in folders:
        yield from walk(root, folder)


def _open(root: Location, file: File, opener: Opener, spool: Spool) -> Iterator[File]:
    with contextlib.ExitStack() as stack:
        if file.zipped:
            file = spool.copy_whole(file.path, stack.enter_context(opened(file, root)), file.size)
        elif file.offset == WHOLE:
            file = file._replace(container=str(file.home(root)))
        yield from opener(file, stack.enter_context(opened(file, root)), spool)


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
