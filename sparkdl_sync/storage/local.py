"""Local disks and mounted file systems."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import stat
from pathlib import Path
from typing import BinaryIO

from sparkdl_sync.storage.filesystem import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    Access,
    Content,
    FileSystem,
    Info,
    chunks,
    partial_path,
)

# Linux keeps a path's ACL, and the one that a folder hands down, in these attributes.
_ACL_ATTRIBUTES = ("system.posix_acl_access", "system.posix_acl_default")
# How a mount without modes of its own, such as a bucket's or a Windows share's, refuses chmod.
_NO_MODES = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS)


class LocalFileSystem(FileSystem):
    """The `FileSystem` of this machine's own paths."""

    def info(self, path: str) -> Info | None:
        try:
            return _info(os.path.basename(path), os.stat(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def list(self, path: str) -> list[Info]:
        try:
            with os.scandir(path) as entries:
                return [info for entry in entries if (info := _entry_info(entry))]
        except FileNotFoundError:
            return []

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def write(self, path: str, content: Content, *, exclusive: bool, access: Access | None) -> None:
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(partial_path(path))
        create = functools.partial(os.open, mode=PRIVATE_FILE.mode if access else 0o666)
        try:
            with open(partial, "wb", opener=create) as file:
                file.writelines(chunks(content))
                file.flush()
                os.fsync(file.fileno())
            if access:
                self.grant(str(partial), access)
            if exclusive:
                _publish_once(partial, target)
            else:
                os.replace(partial, target)
        except OSError as error:
            if error.errno and error.filename is None:
                error.filename = path  # An error from writing does not say which disk is full.
            raise
        finally:
            partial.unlink(missing_ok=True)

    def rename(self, source: str, target: str) -> None:
        os.rename(source, target)

    def remove(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            Path(path).unlink(missing_ok=True)

    def resolve(self, path: str) -> str:
        return os.path.realpath(path)

    def make_private_folder(self, path: str) -> None:
        os.makedirs(path, PRIVATE_FOLDER.mode, exist_ok=True)

    def access(self, path: str) -> Access | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(path)
            acl = tuple((name, os.getxattr(path, name)) for name in _acl_attributes(path))
            return Access(stat.S_IMODE(status.st_mode), status.st_gid, acl)
        return None

    def set_mode(self, path: str, mode: int) -> None:
        try:
            os.chmod(path, mode)
        except OSError as error:
            if error.errno not in _NO_MODES:
                raise

    def set_group(self, path: str, group: int) -> None:
        try:
            os.chown(path, -1, group)
        except OSError as error:  # A container or an NFS client calls a group that it does not know invalid.
            raise PermissionError(str(error)) from None

    def set_acl(self, path: str, acl: tuple[tuple[str, bytes], ...]) -> None:
        for name in _acl_attributes(path):
            os.removexattr(path, name)
        for name, value in acl:
            os.setxattr(path, name, value)


def _acl_attributes(path: str) -> list[str]:
    try:
        return sorted(name for name in os.listxattr(path) if name in _ACL_ATTRIBUTES)
    except (OSError, AttributeError):  # This mount, or this system, has no attributes.
        return []


def _publish_once(partial: Path, target: Path) -> None:
    try:
        os.link(partial, target)
    except FileExistsError:
        raise
    except OSError:
        # Some mounts have no hard links: claim the name, then fill it.
        target.touch(exist_ok=False)
        partial.replace(target)


def _info(name: str, status: os.stat_result) -> Info:
    return Info(name, stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime)


def _entry_info(entry: os.DirEntry[str]) -> Info | None:
    try:
        status = entry.stat()
    except OSError:
        # A broken link is listed as a file, so that reading it reports the reason.
        return Info(entry.name, False, 0, 0)
    # Opening a pipe or a device could block for ever.
    return _info(entry.name, status) if stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode) else None
