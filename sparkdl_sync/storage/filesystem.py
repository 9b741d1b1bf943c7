"""What a storage back end must provide, and the values that it deals in."""

from __future__ import annotations

import posixpath
import re
import stat
import uuid
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple, Protocol

Content = bytes | Iterable[bytes]
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")


class Access(NamedTuple):
    """A mode, with the group and the ACL that give its middle digit a meaning. None leaves one as it is."""

    mode: int
    group: int | str | None = None
    acl: tuple[Any, ...] | None = None  # in the back end's own form, and empty where there is no ACL

    @property
    def is_left_open(self) -> bool:
        """Whether all may read and not write. `mkdir` and `touch` leave that, so it shows no wish to share."""
        return bool(self.mode & stat.S_IROTH) and not self.mode & stat.S_IWOTH

    def closed(self) -> Access:
        """Give the access of the owner alone. The mode's middle digit also limits every entry of an ACL."""
        return Access(self.mode & ~(stat.S_IRWXG | stat.S_IRWXO))

    def for_another_group(self) -> Access:
        """Give the access in which the group has no more than everybody has."""
        of_everybody = (self.mode & stat.S_IRWXO) << 3
        return Access(self.mode & (~stat.S_IRWXG | of_everybody))


PRIVATE_FILE = Access(0o600)
PRIVATE_FOLDER = Access(0o700)


def closed_hdfs_acl(listed: tuple[str, ...]) -> list[str]:
    """Complete the entries that HDFS lists, which lack those in the mode, so that only the owner is let in as yet."""
    has_named_entries = any(not entry.startswith("default:") for entry in listed)
    return ["user::rwx", "mask::---" if has_named_entries else "group::---", "other::---", *listed]


class Info(NamedTuple):
    """What a listing says of a file or a folder."""

    name: str
    is_dir: bool
    size: int
    modified: float  # in the back end's own unit, so only for telling that a file has changed


class FileSystem(Protocol):
    """The operations of a store. Paths are absolute.

    Only a path that is really absent is reported as absent, and other errors raise.
    There is no append: on HDFS, a file whose appender was killed reads as empty or short until its lease is recovered.
    """

    def info(self, path: str) -> Info | None:
        """Describe a path, or give None if it is absent."""

    def list(self, path: str) -> list[Info]:
        """List a folder in any order. An absent one has no entries."""

    def open(self, path: str) -> BinaryIO:
        """Open a seekable file to read."""

    def write(self, path: str, content: Content, *, exclusive: bool, access: Access | None) -> None:
        """Make the file appear whole or not at all, with its parent folders.

        With `exclusive`, an existing file raises FileExistsError instead of being replaced.
        With `access`, the file is private while it is written, and has that access when it appears.
        """

    def rename(self, source: str, target: str) -> None:
        """Move a file or a folder to a path that is free."""

    def remove(self, path: str) -> None:
        """Delete a file or a whole folder, if it exists."""

    def resolve(self, path: str) -> str:
        """Give the path without symbolic links, which only local disks have."""
        return path

    def make_private_folder(self, path: str) -> None:
        """Make a folder that only this user may enter, unless it exists.

        This and the methods below do nothing on a store that has no modes.
        """
        return

    def access(self, path: str) -> Access | None:
        """Say who may use a path, or give None if it is absent."""
        return None

    def set_mode(self, path: str, mode: int) -> None:
        """Do as chmod does."""
        return

    def set_group(self, path: str, group: Any) -> None:
        """Do as chgrp does. It raises PermissionError for a group that this user is not in."""
        return

    def set_acl(self, path: str, acl: tuple[Any, ...]) -> None:
        """Replace a path's ACL with one that `access` gave."""
        return

    def grant(self, path: str, access: Access) -> None:
        """Give a path an access, in an order that at no moment lets anybody else in."""
        now = self.access(path)
        if now is None:
            return
        if access.group not in (None, now.group):
            try:
                self.set_group(path, access.group)
            except PermissionError:
                access = access.for_another_group()
        if access.acl is not None and access.acl != now.acl:
            self.set_acl(path, access.acl)
        self.set_mode(path, access.mode)


def chunks(content: Content) -> Iterable[bytes]:
    """Give any content as pieces of bytes."""
    return [content] if isinstance(content, bytes) else content


def partial_path(path: str) -> str:
    """Make a hidden name beside a file, to write it under."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.partial")


def completed_name(name: str) -> str:
    """Give the name that a file from `partial_path` was to have, and any other name as it is."""
    match = _PARTIAL.fullmatch(name)
    return match[1] if match else name
