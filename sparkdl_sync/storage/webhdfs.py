"""HDFS over its REST interface, from a NameNode or an HttpFS gateway, for clients that cannot reach its RPC ports.

A NameNode replaces a file in one rename. HttpFS cannot rename over a file, so there the old file is first set aside
under a fixed hidden name. While a file is missing, the one that was set aside stands for it in every operation.
So neither a reader nor the successor of a killed writer finds the file absent.
"""

from __future__ import annotations

import contextlib
import functools
import io
import posixpath
from typing import Any, BinaryIO, NamedTuple

from sparkdl_sync.storage.filesystem import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    Access,
    Content,
    FileSystem,
    Info,
    closed_hdfs_acl,
    completed_name,
    partial_path,
)
from sparkdl_sync.storage.ranged import BUFFER_BYTES, RangedFile, changed_error
from sparkdl_sync.storage.webhdfs_client import WebHdfsClient

# A step is repeated only when another process has replaced the file between two of our requests.
_MOST_TRIES = 20


class _Entry(NamedTuple):
    """A file or a folder, under the path that it has on the server."""

    path: str
    is_dir: bool
    size: int
    modified: int
    inode: int | None

    @classmethod
    def of(cls, path: str, status: dict[str, Any]) -> _Entry:
        is_dir = status["type"] == "DIRECTORY"
        return cls(path, is_dir, status["length"], status["modificationTime"], status.get("fileId"))

    def named(self, name: str) -> Info:
        return Info(name, self.is_dir, self.size, self.modified)


class WebHdfs(FileSystem):
    """The `FileSystem` of one web address."""

    def __init__(self, authority: str) -> None:
        self._client = WebHdfsClient(authority)

    def info(self, path: str) -> Info | None:
        entry = self._find(path)
        return entry.named(posixpath.basename(path)) if entry else None

    def list(self, path: str) -> list[Info]:
        return [entry.named(name) for name, entry in self._entries(path).items()]

    def open(self, path: str) -> BinaryIO:
        for _ in range(_MOST_TRIES):
            entry = self._existing(path)
            if entry.is_dir:
                raise IsADirectoryError(f"{self._client.name}{path} is a folder.")
            if entry.size > BUFFER_BYTES:
                ranges = RangedFile(functools.partial(self._read_range, entry), entry.size)
                return io.BufferedReader(ranges, BUFFER_BYTES)
            # One request gives one version of a small file, however often it is replaced.
            with contextlib.suppress(FileNotFoundError):
                content = self._client.call("GET", entry.path, "OPEN")
                if len(content) == entry.size:
                    return io.BytesIO(content)
        raise changed_error(self._client.name + path)

    def write(self, path: str, content: Content, *, exclusive: bool, access: Access | None) -> None:
        partial = partial_path(path)
        try:
            if access:
                self._client.upload(partial, content, permission=f"{PRIVATE_FILE.mode:o}")
                self.grant(partial, access)
            else:
                self._client.upload(partial, content)
            if exclusive:
                self._move_to_free(partial, path)
            else:
                self._replace(partial, path)
        except BaseException:
            with contextlib.suppress(OSError):
                self._delete(partial)
            raise

    def rename(self, source: str, target: str) -> None:
        entry = self._existing(source)
        if entry.path == source:
            self._delete(_aside(source))
        self._move_to_free(entry.path, target)

    def remove(self, path: str) -> None:
        # In the other order, an older version would stand for the file meanwhile.
        self._delete(_aside(path))
        self._delete(path)

    def make_private_folder(self, path: str) -> None:
        self._client.call("PUT", posixpath.dirname(path), "MKDIRS")  # HDFS would give the parents the same mode.
        self._client.call("PUT", path, "MKDIRS", permission=f"{PRIVATE_FOLDER.mode:o}")

    def access(self, path: str) -> Access | None:
        for stored in (path, _aside(path)):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = self._client.ask("GET", stored, "GETFILESTATUS", "FileStatus")
                acl = self._client.ask("GET", stored, "GETACLSTATUS", "AclStatus") if status.get("aclBit") else {}
                return Access(int(status["permission"], 8), status["group"], tuple(acl.get("entries", ())))
        return None

    def set_mode(self, path: str, mode: int) -> None:
        self._client.call("PUT", path, "SETPERMISSION", permission=f"{mode:o}")

    def set_group(self, path: str, group: str) -> None:
        self._client.call("PUT", path, "SETOWNER", group=group)

    def set_acl(self, path: str, acl: tuple[str, ...]) -> None:
        self._client.call("PUT", path, "REMOVEDEFAULTACL")
        self._client.call("PUT", path, "SETACL", aclspec=",".join(closed_hdfs_acl(acl)))

    def _find(self, path: str) -> _Entry | None:
        """Look a path up, or else the file that was set aside for it."""
        if entry := self._status(path):
            return entry
        folder, name = posixpath.split(path)
        before = self._status(folder)
        if before is None or not before.is_dir:
            return None
        entry = self._status(path) or self._status(_aside(path))
        if entry or self._status(folder) == before:
            return entry
        # The folder has changed, so the file may have moved between the look-ups. A listing shows both names at once.
        return self._entries(folder).get(name)

    def _existing(self, path: str) -> _Entry:
        entry = self._find(path)
        if entry is None:
            raise FileNotFoundError(f"{self._client.name}{path} does not exist.")
        return entry

    def _status(self, path: str) -> _Entry | None:
        try:
            return _Entry.of(path, self._client.ask("GET", path, "GETFILESTATUS", "FileStatus"))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _entries(self, folder: str) -> dict[str, _Entry]:
        """List a folder by name. A file that was set aside has its own name, unless a newer one has taken it."""
        try:
            statuses = self._client.ask("GET", folder, "LISTSTATUS", "FileStatuses")["FileStatus"]
        except FileNotFoundError:
            return {}
        entries: dict[str, _Entry] = {}
        for status in statuses:
            name = status["pathSuffix"]
            entry = _Entry.of(posixpath.join(folder, name), status)
            if name == _aside(completed_name(name)):
                entries.setdefault(completed_name(name), entry)
            else:
                entries[name] = entry
        return entries

    def _read_range(self, entry: _Entry, offset: int, length: int) -> bytes:
        """Read a part of a file, and never of another that has taken its path."""
        with contextlib.suppress(FileNotFoundError):
            content = self._client.call("GET", entry.path, "OPEN", offset=offset, length=length)
            if len(content) == length and self._status(entry.path) == entry:
                return content
        raise changed_error(self._client.name + entry.path)

    def _replace(self, partial: str, path: str) -> None:
        """Give a complete upload its name, in place of any file that has it."""
        aside = _aside(path)
        for _ in range(_MOST_TRIES):
            old = self._status(path)
            if old and old.is_dir:
                raise IsADirectoryError(f"{self._client.name}{path} is a folder, so a file cannot replace it.")
            if self._move(partial, path, "OVERWRITE"):
                self._delete(aside)
                return
            if old and not self._move(path, aside) and self._status(path):
                self._delete(aside)  # A writer was killed before it could delete this older version.
        self._move(aside, path)
        raise self._not_renamed(partial, path)

    def _move_to_free(self, source: str, target: str) -> None:
        # HttpFS would move the source into a folder that is there, and knows nothing of a file that was set aside.
        if self._find(target) is None:
            if self._move(source, target):
                return
            if self._find(target) is None:
                self._existing(source)
                self._existing(posixpath.dirname(target))
                raise self._not_renamed(source, target)
        raise FileExistsError(f"{self._client.name}{target} already exists.")

    def _move(self, source: str, target: str, option: str = "NONE") -> bool:
        """Try a rename. A NameNode raises if it fails. HttpFS ignores the option, and answers only true or false."""
        answer = self._client.ask("PUT", source, "RENAME", "boolean", destination=target, renameoptions=option)
        return answer is not False

    def _delete(self, path: str) -> None:
        # The answer is false for a path that is absent, too.
        if self._client.ask("DELETE", path, "DELETE", "boolean", recursive="true"):
            return
        if self._status(path) and not self._client.ask("DELETE", path, "DELETE", "boolean", recursive="true"):
            raise OSError(f"{self._client.name} would not delete {path}. The NameNode's log has the reason.")

    def _not_renamed(self, source: str, target: str) -> OSError:
        return OSError(f"{self._client.name} would not rename {source} to {target}. The NameNode's log has the reason.")


def _aside(path: str) -> str:
    """Name the place of a file that is being replaced. It has the form of `partial_path`, and so is known as ours."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name}.00000000.partial")
