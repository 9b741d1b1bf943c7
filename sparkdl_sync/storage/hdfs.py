"""HDFS through hdfs-native, which needs neither a JVM nor libhdfs.

It finds an HA name service's NameNodes in the settings, and authenticates with the delegation token
in HADOOP_TOKEN_FILE_LOCATION or else with the user's Kerberos ticket.
"""

from __future__ import annotations

import contextlib
import io
import os
import posixpath
import re
import socket
from collections.abc import Iterator
from typing import BinaryIO

from hdfs_native import Client, WriteOptions

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage.filesystem import Content, FileSystem, Info, chunks, partial_path
from sparkdl_sync.storage.hadoop_settings import hadoop_settings, hadoop_user
from sparkdl_sync.storage.ranged import RangedFile

_DENIED = re.compile("AccessControlException|InvalidToken|GSSAPI|SASL|Kerberos", re.IGNORECASE)


class _NoNameNodeError(UsageError, ConnectionError):
    """No NameNode answers. To a quick command that is a wrong address, and to a run it is an outage to wait out."""


class Hdfs(FileSystem):
    """The `FileSystem` of one NameNode or name service."""

    def __init__(self, authority: str) -> None:
        settings = hadoop_settings()
        self._url = f"hdfs://{authority}"
        if f"dfs.ha.namenodes.{authority}" not in settings:
            if ":" not in authority:
                self._url += ":8020"
            _require_listening(self._url)
        if settings.get("hadoop.security.authentication", "simple").lower() == "simple":
            os.environ.setdefault("HADOOP_USER_NAME", hadoop_user())
        umask = settings.get("fs.permissions.umask-mode", "022")
        self._permission = 0o666 & ~int(umask if umask.isdecimal() else "077", 8)
        with self._errors(""):
            self._client = Client(self._url, settings)

    def info(self, path: str) -> Info | None:
        with contextlib.suppress(FileNotFoundError), self._errors(path):
            status = self._client.get_file_info(path)
            return Info(posixpath.basename(path), status.isdir, status.length, status.modification_time)
        return None

    def list(self, path: str) -> list[Info]:
        with contextlib.suppress(FileNotFoundError), self._errors(path):
            found = self._client.list_status(path)
            return [Info(posixpath.basename(s.path), s.isdir, s.length, s.modification_time) for s in found]
        return []

    def open(self, path: str) -> BinaryIO:
        with self._errors(path):
            reader = self._client.read(path)

        def read(offset: int, size: int) -> bytes:
            with self._errors(path):
                return reader.read_range(offset, size)

        return io.BufferedReader(RangedFile(read, len(reader)), 256 * 1024)

    def write(self, path: str, content: Content, *, exclusive: bool) -> None:
        partial = partial_path(path)
        try:
            with self._errors(path):
                with self._client.create(partial, WriteOptions(permission=self._permission)) as file:
                    for chunk in chunks(content):
                        file.write(chunk)
                self._client.rename(partial, path, overwrite=not exclusive)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(partial)
            raise

    def rename(self, source: str, target: str) -> None:
        with self._errors(source):
            self._client.rename(source, target)

    def remove(self, path: str) -> None:
        with self._errors(path):
            self._client.delete(path, recursive=True)

    def resolve(self, path: str) -> str:
        return path

    @contextlib.contextmanager
    def _errors(self, path: str) -> Iterator[None]:
        """Give the library's errors their usual types, without the NameNode's Java stack."""
        try:
            yield
        except (OSError, RuntimeError) as error:
            reason = re.split(r"\n\tat |\\n\\tat ", str(error))[0].replace('\\"', '"')
            reason = re.sub(r'^\w*RPCError\("(?:\w+\.)*(\w+)", "', r"\1: ", reason)
            if _DENIED.search(reason.replace(path, "")):
                hint = "" if "Permission denied" in reason else " On a secured cluster, run kinit first."
                raise PermissionError(f"{self._url}{path}: {reason}.{hint}") from None
            kind = type(error) if isinstance(error, OSError) else OSError
            raise kind(f"{self._url}{path}: {reason}") from None


def _require_listening(url: str) -> None:
    """Refuse a NameNode that is down. The library would retry it for about three minutes, in silence."""
    host, _, port = url.removeprefix("hdfs://").rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()
    except (OSError, ValueError) as error:
        raise _NoNameNodeError(
            f"No NameNode answers at {url} ({error}). Check the address; for a name service, "
            "set HADOOP_CONF_DIR to the cluster's settings."
        ) from None
