"""A path on some file system, as a plain value that can travel to executors."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, BinaryIO
from urllib.parse import unquote

from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.storage import viewfs
from sparkdl_sync.storage.filesystem import PRIVATE_FILE, Access, Content, FileSystem, Info
from sparkdl_sync.storage.hadoop_settings import hadoop_settings
from sparkdl_sync.storage.local import LocalFileSystem
from sparkdl_sync.storage.ranged import RetryingFile
from sparkdl_sync.storage.retries import is_retrying, with_retries

SCHEMES = ("file", "hdfs", "viewfs", "webhdfs", "s3", "s3a", "gs")
_SUPPORTED = ", ".join(SCHEMES)
# Each read of a remote file waits for a round trip.
_CHUNK_BYTES = 2**23
_SAME_STORE = {"s3a": "s3", "webhdfs": "hdfs"}
PathLike = str | os.PathLike[str]
_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/]*)(.*)", re.DOTALL)
_SHORT_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


@dataclass(frozen=True)
class Location:
    """A file or a folder on any store. Within `retries.retrying`, its operations ride out passing errors."""

    scheme: str
    authority: str
    path: str

    def __truediv__(self, name: str) -> Location:
        return Location(self.scheme, self.authority, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.scheme}://{self.authority}{self.path}"

    @property
    def is_local(self) -> bool:
        """Whether this is on a local disk or a mount."""
        return self.scheme == "file"

    @property
    def name(self) -> str:
        """The last part of the path."""
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        """The folder that holds this."""
        return replace(self, path=posixpath.dirname(self.path))

    @property
    def _system(self) -> FileSystem:
        return _connect(self.scheme, self.authority)

    def info(self) -> Info | None:
        """Describe this path, or give None if it is absent."""
        return with_retries(self, lambda: self._system.info(self.path))

    def exists(self, *, patient: bool = True) -> bool:
        """Tell whether anything is here. Without `patient`, an error is never retried."""
        return (self.info() if patient else self._system.info(self.path)) is not None

    def is_dir(self) -> bool:
        """Tell whether this is a folder."""
        info = self.info()
        return info is not None and info.is_dir

    def list(self) -> list[Info]:
        """List this folder by name. An absent one has no entries."""
        return sorted(with_retries(self, lambda: self._system.list(self.path)))

    def open(self) -> BinaryIO:
        """Open this file to read."""
        return io.BufferedReader(RetryingFile(self, self._open)) if is_retrying() else self._open()

    def _open(self) -> BinaryIO:
        return self._system.open(self.path)

    def read(self) -> bytes:
        """Read the whole of this file."""
        try:
            return with_retries(self, self._read)
        except OSError:
            if self.is_local or is_retrying():
                raise
            # A remote file that is replaced while it is being read loses its blocks.
            return self._read()

    def _read(self) -> bytes:
        with self._open() as file:
            return file.read()

    def chunks(self) -> Iterator[bytes]:
        """Read this file a piece at a time."""
        with self.open() as file:
            yield from iter(functools.partial(file.read, _CHUNK_BYTES), b"")

    def sha256(self) -> str:
        """Hash this file. `hashlib.file_digest` would read it in pieces that are too small for a remote store."""
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def write(self, content: Content, *, exclusive: bool = False, private: bool = False) -> None:
        """Make this file appear whole or not at all. With `exclusive`, an existing one raises FileExistsError.

        A file that is replaced keeps its access. With `private`, a new one is for its owner alone.
        A stream and an exclusive write are not safe to repeat, so they are never retried.
        """
        write = functools.partial(self._write, content, exclusive, private)
        if isinstance(content, bytes) and not exclusive:
            with_retries(self, write)
        else:
            write()

    def write_pieces(self, make: Callable[[], Iterable[bytes]]) -> str:
        """Write a stream that can be made again, as a retry needs, and give its digest."""

        def attempt() -> str:
            digest = hashlib.sha256()

            def hashed() -> Iterator[bytes]:
                for piece in make():
                    digest.update(piece)
                    yield piece

            self.write(hashed())
            return digest.hexdigest()

        return with_retries(self, attempt)

    def _write(self, content: Content, exclusive: bool, private: bool) -> None:
        access = (self.chosen_access() or PRIVATE_FILE) if private else self.access()
        self._system.write(self.path, content, exclusive=exclusive, access=access)

    def rename(self, target: Location) -> None:
        """Move this file or folder to a free path on the same store."""
        self._system.rename(self.path, target.path)

    def remove(self) -> None:
        """Delete this file or this whole folder, if it exists."""
        with_retries(self, lambda: self._system.remove(self.path))

    def make_folder(self) -> None:
        """Make a folder with its parent's access, unless it exists."""
        if not self.exists():
            self.parent.make_folder()
            with_retries(self, lambda: self._system.make_private_folder(self.path))
            if access := self.parent.access():
                self.grant(access)

    def make_private_folder(self) -> None:
        """Make a folder that only this user may enter, or close one that was left open.

        Any other access was somebody's choice, and stays. An object store leaves all this to its bucket's policy.
        """
        with_retries(self, lambda: self._system.make_private_folder(self.path))
        access = self.access()
        if access and access.is_left_open:
            with contextlib.suppress(PermissionError):  # It is another user's.
                self.grant(access.closed())

    def access(self) -> Access | None:
        """Say who may use this path. It gives None if the path is absent, or if its store has no modes."""
        return with_retries(self, lambda: self._system.access(self.path))

    def chosen_access(self) -> Access | None:
        """Give the access that an output takes over from what it replaces, unless that is empty and was left open."""
        access = self.access()
        if access and access.is_left_open and (info := self.info()):
            return access if (self.list() if info.is_dir else info.size) else None
        return access

    def grant(self, access: Access) -> None:
        """Set who may use this path."""
        with_retries(self, lambda: self._system.grant(self.path, access))

    def resolved(self) -> Location:
        """Give this path without symbolic links."""
        return replace(self, path=self._system.resolve(self.path))

    def contains(self, other: Location) -> bool:
        """Tell whether `other` is this path or lies within it, however the two are spelt."""
        outer = self.resolved()
        inner = other.resolved()
        store = _SAME_STORE.get(outer.scheme, outer.scheme)
        if store != _SAME_STORE.get(inner.scheme, inner.scheme):
            return False
        if not f"{inner.path}/".startswith(f"{outer.path.rstrip('/')}/"):
            return outer.is_local and _is_mounted_above(outer.path, inner.path)
        if outer.authority == inner.authority:
            return True
        # One HDFS has several addresses. Two clusters would not agree on a time of change, to the millisecond.
        info = outer.info() if store == "hdfs" else None
        return info is not None and info == replace(inner, path=outer.path).info()

    def nearest_existing(self) -> Location:
        """Give this path, or else the closest one above it that exists."""
        return self if self.parent == self or self.exists() else self.parent.nearest_existing()

    def require_writable(self) -> None:
        """Refuse early a local path at which no folder can be made, or which would not outlast the job."""
        if self.is_local:
            if any(folder.contains(self) for folder in _container_folders()):
                raise UsageError(
                    f"Cannot write in {self}: this program runs in a YARN container, and YARN deletes that folder when "
                    "the job ends. A relative path lies there too. Give a URI such as hdfs:///user/me/NAME, or an "
                    "absolute path on a shared mount."
                )
            above = self.nearest_existing()
            if not above.is_dir():
                raise UsageError(f"Cannot write {self}: {above} is a file. Choose another path.")
            if not os.access(above.path, os.W_OK | os.X_OK):
                raise UsageError(f"Cannot write {self}: {above} is not writable. Choose another path.")

    def read_json(self) -> dict[str, Any]:
        """Read this file as a JSON object."""
        try:
            content = json.loads(self.read())
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise UsageError(f"{self} is damaged: it is not a JSON object. Restore it from a copy.")
        return content

    def write_json(self, content: dict[str, Any], *, exclusive: bool = False) -> None:
        """Write a JSON object, as `write` does."""
        self.write(json.dumps(content, indent=1).encode() + b"\n", exclusive=exclusive)

    def suggestion(self) -> str:
        """Give a sentence that names an existing path like this absent one, or an empty string."""
        folder = self.parent.nearest_existing()
        missing = self.path.removeprefix(folder.path).lstrip("/").partition("/")[0]
        try:
            names = [entry.name for entry in folder.list()]
        except OSError:
            return ""
        hint = did_you_mean(missing, names)
        return hint.replace("mean ", f"mean {str(folder).rstrip('/')}/", 1)


def _container_folders() -> list[Location]:
    """Give the folders that YARN lends to this process's container, if it has one. The working folder is in one."""
    if "CONTAINER_ID" not in os.environ:
        return []
    paths = [path for name in ("LOCAL_DIRS", "LOG_DIRS") for path in os.environ.get(name, "").split(",")]
    return [Location("file", "", path) for path in paths if os.path.isabs(path)]


def _is_mounted_above(outer: str, inner: str) -> bool:
    """Tell whether a folder is `inner` or above it under another name, as with a bind mount or another letter case."""
    if not os.path.isdir(outer):
        return False
    path = PurePath(inner)
    return any(os.path.isdir(above) and os.path.samefile(above, outer) for above in (path, *path.parents))


def locate(where: PathLike | Location) -> Location:
    """Parse a path or a URI. One without a scheme is local, and is made absolute because executors run elsewhere."""
    if isinstance(where, Location):
        return where
    if not isinstance(where, (str, os.PathLike)):
        raise UsageError(f"Expected a path or a URI, not a {type(where).__name__}.")
    text = os.fspath(where)
    if not text:
        raise UsageError("A path is empty. Is a shell variable unset?")
    match = _URI.fullmatch(re.sub(r"^(hdfs|viewfs):/(?!/)", r"\1:///", text))
    if match is None:
        return _local(text)
    scheme = match.group(1).lower()
    authority = match.group(2)
    path = match.group(3) or "/"
    if scheme != "file":
        return _remote(scheme, authority, "/" + posixpath.normpath(path).lstrip("/"), text)
    if authority not in ("", "localhost"):
        raise UsageError(f"{text} names the host '{authority}'. A local URI has three slashes: file:///path.")
    # Path.as_uri() escapes a name, but Hadoop's tools do not.
    return Location("file", "", os.path.abspath(path if os.path.exists(path) else unquote(path)))


def _local(text: str) -> Location:
    """Parse a path with no "://". One such as dbfs:/mnt is a URI to Hadoop, and is not taken for a local folder."""
    if text.startswith("file:/"):
        return Location("file", "", os.path.abspath(text.removeprefix("file:")))
    if match := _SHORT_URI.match(text):
        scheme = match[1].lower()
        fault = f"needs two slashes after {scheme}:" if scheme in SCHEMES else f"is on {scheme}, which is not supported"
        raise UsageError(f"{text} {fault}. Use {_SUPPORTED}, or write ./{text} for a local folder of that name.")
    return Location("file", "", os.path.abspath(os.path.expanduser(text)))


def _remote(scheme: str, authority: str, path: str, text: str) -> Location:
    if scheme not in SCHEMES:
        raise UsageError(f"{scheme}:// is not supported.{did_you_mean(scheme, SCHEMES)} Use {_SUPPORTED}.")
    if "@" in authority:
        raise UsageError(f"A {scheme}:// URI cannot hold a user or a key. Put keys in Hadoop's settings.")
    if scheme != "viewfs":
        return Location(scheme, authority or _default_authority(scheme, text), path)
    settings = hadoop_settings()
    default = _URI.fullmatch(settings.get("fs.defaultFS", ""))
    table = authority or (default[2] if default and default[1] == scheme else "")
    target = viewfs.target(table, path, settings)
    if target.startswith("viewfs:"):
        raise UsageError(f"{text} is mounted from another mount table. Give its hdfs:// URI instead.")
    return locate(target)


def _default_authority(scheme: str, text: str) -> str:
    match = _URI.fullmatch(hadoop_settings().get("fs.defaultFS", ""))
    if match is None or match[1] != scheme or not match[2]:
        missing = "NameNode" if "hdfs" in scheme else "bucket"
        fix = "Set HADOOP_CONF_DIR to the cluster's settings, or write" if scheme == "hdfs" else "Write"
        raise UsageError(f"{text} names no {missing}. {fix} {scheme}://NAME/PATH.")
    return match[2]


@functools.cache
def _connect(scheme: str, authority: str) -> FileSystem:
    """Give a store's back end. Its library is imported only when a path needs it."""
    if scheme == "file":
        return LocalFileSystem()
    if scheme == "hdfs":
        from sparkdl_sync.storage.hdfs import Hdfs

        return Hdfs(authority)
    if scheme == "webhdfs":
        from sparkdl_sync.storage.webhdfs import WebHdfs

        return WebHdfs(authority)
    from sparkdl_sync.storage.object_store import ObjectStore

    return ObjectStore(scheme, authority)
