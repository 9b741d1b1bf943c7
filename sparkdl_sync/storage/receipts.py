"""Keeps the size and the digest of every file of an output, to tell later whether it is as we wrote it.

A folder's receipt is a hidden file within it, and a file's is a hidden file beside it.
A large output also has each file's time of change, so that only a file that was touched is read again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage.filesystem import Content, Info, chunks
from sparkdl_sync.storage.location import Location

# The SHA-256 digests that a writer knows already, by path.
Digests = Mapping[str, str | None]

NAME = ".sparkdl-sync-receipt"
# Those who read an output may leave notes in this folder of it. No receipt lists them.
READERS = ".sparkdl-sync-readers"
FORMAT_VERSION = 1
LARGE_BYTES = 2**28
# A file's receipt is written first, so it must also vouch for what a killed writer has not replaced.
_VERSIONS_KEPT = 4


class Written(NamedTuple):
    """A file as we wrote it. Its path is given from the output's folder, and is empty where the file is the output."""

    path: str
    size: int
    sha256: str | None
    stamp: str | None = None


@dataclass(frozen=True)
class Receipt:
    """The receipt of the output at `place`. One that was written for another `kind` of output vouches for nothing."""

    place: Location
    kind: str

    def read(self) -> list[Written]:
        """List what we wrote. A receipt that is absent, damaged or closed to this user lists nothing."""
        try:
            content = self._file(is_folder=self.place.is_dir()).read_json()
            return [Written(**entry) for entry in content["files"]] if content["kind"] == self.kind else []
        except (FileNotFoundError, NotADirectoryError, PermissionError, UsageError, KeyError, TypeError):
            return []

    def changed(self) -> list[str]:
        """Give the listed paths whose files are there, and are not as we wrote them."""
        found = _files(self.place)
        listed = [entry for entry in self.read() if entry.path in found]
        paths = {entry.path for entry in listed}
        for entry in reversed(listed):
            if entry.path in paths and _is_same(_at(self.place, entry.path), found[entry.path], entry):
                paths.remove(entry.path)
        return sorted(paths)

    def write_with(self, content: Content, *, private: bool) -> None:
        """Write the output, which is one file, and this receipt."""

        def noted() -> Iterator[bytes]:
            digest = hashlib.sha256()
            size = 0
            for chunk in chunks(content):
                digest.update(chunk)
                size += len(chunk)
                yield chunk
            self._add_version(Written("", size, digest.hexdigest()), private=private)

        # Bytes are passed on as bytes, because only their write is safe to repeat.
        self.place.write(b"".join(noted()) if isinstance(content, bytes) else noted(), private=private)
        self._add_stamps()

    @contextlib.contextmanager
    def moving(self, made: Location, digests: Digests) -> Iterator[None]:
        """Record a finished output, which the block moves to its place."""
        files = _files(made)
        if made.is_dir():
            (made / NAME).write(self._encoded(_measured(made, files, digests)))
        else:
            self._add_version(Written("", files[""].size, digests.get("") or made.sha256()), private=True)
        yield
        self._add_stamps()  # Moving a file may change its time.

    def record(self, is_own: Callable[[str], object], digests: Digests | None = None) -> None:
        """Record the files that were written in a folder in place, perhaps among others."""
        files = {path: info for path, info in _files(self.place).items() if is_own(path)}
        self._file(is_folder=True).write(self._encoded(_measured(self.place, files, digests or {})))
        self._add_stamps()

    def lists(self, is_own: Callable[[str], object]) -> bool:
        """Tell whether a folder's own files are those that are listed, by their paths."""
        return {entry.path for entry in self.read()} == set(filter(is_own, _files(self.place)))

    def _add_version(self, version: Written, *, private: bool) -> None:
        earlier = [entry for entry in self.read() if not entry.path and entry.sha256 != version.sha256]
        self._file(is_folder=False).write(self._encoded([*earlier, version][-_VERSIONS_KEPT:]), private=private)

    def _add_stamps(self) -> None:
        is_folder = self.place.is_dir()
        listed = self.read() if is_folder else self.read()[-1:]
        if sum(entry.size for entry in listed) > LARGE_BYTES:
            found = _files(self.place)
            stamped = [entry._replace(stamp=_stamp(_at(self.place, entry.path), found[entry.path])) for entry in listed]
            self._file(is_folder=is_folder).write(self._encoded(stamped))

    def _encoded(self, listed: list[Written]) -> bytes:
        files = [entry._asdict() for entry in listed]
        return json.dumps({"format_version": FORMAT_VERSION, "kind": self.kind, "files": files}).encode()

    def _file(self, *, is_folder: bool) -> Location:
        return self.place / NAME if is_folder else self.place.parent / f".{self.place.name}{NAME}"


def _measured(folder: Location, files: Mapping[str, Info], digests: Digests) -> list[Written]:
    """Hash the files that have no digest yet, unless that is much to read. Only their stamps then vouch for them."""
    unknown = [path for path in files if not digests.get(path)]
    if sum(files[path].size for path in unknown) <= LARGE_BYTES:
        digests = {**digests, **{path: (folder / path).sha256() for path in unknown}}
    return [Written(path, info.size, digests.get(path)) for path, info in files.items()]


def _is_same(file: Location, info: Info, entry: Written) -> bool:
    if info.size != entry.size:
        return False
    if entry.stamp is None:
        return entry.sha256 == file.sha256()
    stamp = _stamp(file, info)
    return stamp == entry.stamp or (entry.sha256 is not None and entry.sha256 == _digest_at(file, stamp))


@functools.cache
def _digest_at(file: Location, stamp: str) -> str:
    """Hash a file once for each stamp. A command looks at what it will replace both before and after its work."""
    return file.sha256()


def _stamp(file: Location, info: Info) -> str:
    """Give what any edit changes. A local tool can put the time of modification back, but not that of the inode."""
    return f"{info.modified} {os.stat(file.path).st_ctime_ns}" if file.is_local else str(info.modified)


def _files(place: Location) -> dict[str, Info]:
    """Describe each file of an output by its path, apart from the receipt."""
    info = place.info()
    if info is None or not info.is_dir:
        return {"": info} if info else {}
    files = {}
    for entry in place.list():
        inner = place / entry.name
        if not entry.is_dir:
            files[entry.name] = entry
        elif entry.name != READERS and not (inner.is_local and os.path.islink(inner.path)):
            files |= {f"{entry.name}/{path}": found for path, found in _files(inner).items()}
    files.pop(NAME, None)
    return files


def _at(place: Location, path: str) -> Location:
    return place / path if path else place
