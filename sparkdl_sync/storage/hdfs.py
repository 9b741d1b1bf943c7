"""HDFS through hdfs-native, which needs neither a JVM nor libhdfs.

It authenticates with a keytab if it was given one, or else with a container's delegation token, or else with the user's
Kerberos ticket. Every call has a deadline, after which the next call looks for the active NameNode anew.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

from hdfs_native import AclEntry, Client, WriteOptions

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import credentials, kerberos, namenodes
from sparkdl_sync.storage.deadlines import SilenceError, within
from sparkdl_sync.storage.filesystem import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    Access,
    Content,
    FileSystem,
    Info,
    chunks,
    closed_hdfs_acl,
    partial_path,
)
from sparkdl_sync.storage.hadoop_settings import hadoop_settings, hadoop_user, seconds_setting
from sparkdl_sync.storage.ranged import BUFFER_BYTES, RangedFile

T = TypeVar("T")
_LISTED_AT_ONCE = 1000
_REPLICAS = 3
_MODE_BITS = 0o1777  # Older NameNodes put flags above these.
_SLOWEST_BYTES_A_SECOND = 10**6
_KDC_DOWN = re.compile("Cannot contact any KDC|Cannot resolve (network address|servers) for KDC")
_KEY_ERROR = re.compile("KMS|GSSAPI")


class Hdfs(FileSystem):
    """The `FileSystem` of one NameNode or name service."""

    def __init__(self, authority: str) -> None:
        settings = hadoop_settings()
        self._authority = authority
        self._settings = settings
        self._client: Client | None = None
        if not kerberos.is_secured(settings):
            os.environ.setdefault("HADOOP_USER_NAME", hadoop_user())
        umask = settings.get("fs.permissions.umask-mode", "022")
        self._umask = int(umask if umask.isdecimal() else "077", 8)
        self._call_seconds = seconds_setting(settings, "ipc.client.rpc-timeout.ms", 120)
        # The library must have time to give up on each replica's DataNode, and to try the next.
        datanode_seconds = seconds_setting(settings, "dfs.client.socket-timeout", 60)
        self._transfer_seconds = self._call_seconds + _REPLICAS * datanode_seconds

    def info(self, path: str) -> Info | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._using(path) as client:
            status = self._ask(lambda: client.get_file_info(path))
            return Info(posixpath.basename(path), status.isdir, status.length, status.modification_time)
        return None

    def list(self, path: str) -> list[Info]:
        with contextlib.suppress(FileNotFoundError), self._using(path) as client:
            statuses = client.list_status(path)
            found = []
            while page := self._ask(lambda: list(itertools.islice(statuses, _LISTED_AT_ONCE))):
                found += [Info(posixpath.basename(s.path), s.isdir, s.length, s.modification_time) for s in page]
            return found
        return []

    def open(self, path: str) -> BinaryIO:
        with self._using(path) as client, self._needing_key(client, path):
            reader = self._ask(lambda: client.read(path))

        def read(offset: int, size: int) -> bytes:
            with self._errors(path):
                return self._transfer(lambda: reader.read_range(offset, size), size)

        return io.BufferedReader(RangedFile(read, len(reader)), BUFFER_BYTES)

    def write(self, path: str, content: Content, *, exclusive: bool, access: Access | None) -> None:
        partial = partial_path(path)
        options = WriteOptions(permission=PRIVATE_FILE.mode if access else 0o666 & ~self._umask)
        with self._using(path) as client:
            try:
                with self._needing_key(client, path):
                    # The library's own wrapper would close the file when it is collected, with no deadline.
                    file = self._ask(lambda: client.inner.create(partial, options))
                for chunk in chunks(content):
                    self._transfer(functools.partial(file.write, chunk), len(chunk))
                self._transfer(file.close, 0)
                if access:
                    self.grant(partial, access)
                self._ask(lambda: client.rename(partial, path, overwrite=not exclusive))
            except BaseException as error:
                if isinstance(error, SilenceError):
                    self._client = None
                # A rename that is still on its way then finds nothing, and cannot replace a later write.
                with contextlib.suppress(OSError):
                    self.remove(partial)
                raise

    def rename(self, source: str, target: str) -> None:
        with self._using(source) as client:
            self._ask(lambda: client.rename(source, target))

    def remove(self, path: str) -> None:
        with self._using(path) as client:
            self._ask(lambda: client.delete(path, recursive=True))

    def make_private_folder(self, path: str) -> None:
        with self._using(path) as client:
            # HDFS would give the parents the folder's own mode.
            self._ask(lambda: client.mkdirs(posixpath.dirname(path), 0o777 & ~self._umask, create_parent=True))
            self._ask(lambda: client.mkdirs(path, PRIVATE_FOLDER.mode, create_parent=True))

    def access(self, path: str) -> Access | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._using(path) as client:
            status = self._ask(lambda: client.get_file_info(path))
            return Access(status.permission & _MODE_BITS, status.group, self._acl(client, path))
        return None

    def _acl(self, client: Client, path: str) -> tuple[str, ...]:
        try:
            return tuple(map(_acl_text, self._ask(lambda: client.get_acl_status(path)).entries))
        except (OSError, RuntimeError) as error:
            if "dfs.namenode.acls.enabled" not in str(error):  # They are off by default before Hadoop 3.3.
                raise
            return ()

    def set_mode(self, path: str, mode: int) -> None:
        with self._using(path) as client:
            self._ask(lambda: client.set_permission(path, mode))

    def set_group(self, path: str, group: str) -> None:
        with self._using(path) as client:
            self._ask(lambda: client.set_owner(path, group=group))

    def set_acl(self, path: str, acl: tuple[str, ...]) -> None:
        entries = list(map(_acl_entry, closed_hdfs_acl(acl)))
        with self._using(path) as client:
            self._ask(lambda: client.remove_default_acl(path))
            self._ask(lambda: client.set_acl(path, entries))

    def _ask(self, call: Callable[[], T]) -> T:
        return within(self._call_seconds, call)

    def _transfer(self, call: Callable[[], T], size: int) -> T:
        return within(self._transfer_seconds + size / _SLOWEST_BYTES_A_SECOND, call)

    @contextlib.contextmanager
    def _using(self, path: str) -> Iterator[Client]:
        """Give the client for calls about a path. One that meets silence is not used again."""
        with self._errors(path):
            client = self._client or namenodes.connect(self._authority, self._settings, self._call_seconds)
            self._client = client
            try:
                yield client
            except SilenceError:
                if self._client is client:
                    self._client = None
                raise

    @contextlib.contextmanager
    def _needing_key(self, client: Client, path: str) -> Iterator[None]:
        """Explain a file in an encryption zone, whose key the library can fetch only with a ticket or a keytab."""
        try:
            yield
        except (OSError, RuntimeError) as error:
            has_only_token = credentials.TOKEN_FILE_VARIABLE in os.environ and not kerberos.keytab()
            if not (has_only_token and _KEY_ERROR.search(str(error).replace(path, ""))):
                raise
            self._ask(lambda: client.get_file_info("/"))  # This raises if it is the NameNode that refuses us.
            raise UsageError(
                f"hdfs://{self._authority}{path} is in an encryption zone, whose keys a container cannot fetch with "
                "its delegation token. Give `submit` a --keytab, or use a folder outside the zone."
            ) from None

    @contextlib.contextmanager
    def _errors(self, path: str) -> Iterator[None]:
        """Give the library's errors their usual types, without the NameNode's Java stack."""
        try:
            yield
        except namenodes.NoNameNodeError:
            raise
        except (OSError, RuntimeError) as error:
            reason = re.split(r"\n\tat |\\n\\tat ", str(error))[0].replace('\\"', '"')
            reason = re.sub(r'^\w*RPCError\("(?:\w+\.)*(\w+)", "', r"\1: ", reason)
            where = f"hdfs://{self._authority}{path}"
            if namenodes.BELOW_A_FILE in reason.replace(path, ""):
                raise NotADirectoryError(f"{where}: {reason}") from None
            if namenodes.DENIED.search(reason.replace(path, "")) and not _KDC_DOWN.search(reason):
                raise PermissionError(f"{where}: {reason}.{_login_advice(reason)}") from None
            kind = type(error) if isinstance(error, OSError) else OSError
            raise kind(f"{where}: {reason}") from None


def _acl_text(entry: AclEntry) -> str:
    return f"{entry.scope}:{entry.type}:{entry.name or ''}:{entry.permissions}".removeprefix("access:")


def _acl_entry(text: str) -> AclEntry:
    fields: list[Any] = text.split(":")
    kind, name, permissions = fields[-3:]
    return AclEntry(kind, "default" if text.startswith("default:") else "access", permissions, name or None)


def _login_advice(reason: str) -> str:
    """Say how to log in, in a sentence with a leading space, unless the user is known and lacks a permission."""
    if "Permission denied" in reason:
        return ""
    if keytab := kerberos.keytab():
        return f" Check the keytab with: kinit -kt {keytab.path} {keytab.principal}"
    if credentials.TOKEN_FILE_VARIABLE in os.environ:
        return (
            " The job's delegation token has expired, or is for another HDFS. Submit it again, with a --keytab "
            "if it is long, and name any other HDFS in spark.kerberos.access.hadoopFileSystems."
        )
    return " On a secured cluster, run kinit first."
