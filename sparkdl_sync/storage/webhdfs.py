"""HDFS over its REST interface, for clients that cannot reach its RPC ports. Simple authentication only.

The libraries for it do not offer the overwriting rename that makes a write whole or absent.
"""

from __future__ import annotations

import contextlib
import io
import json
import posixpath
import string
import urllib.error
import urllib.request
from typing import Any, BinaryIO
from urllib.parse import quote, urlencode

from sparkdl_sync.storage.filesystem import Content, FileSystem, Info, chunks, partial_path
from sparkdl_sync.storage.hadoop_settings import hadoop_user
from sparkdl_sync.storage.ranged import RangedFile

_ERRORS = {
    "FileNotFoundException": FileNotFoundError,
    "FileAlreadyExistsException": FileExistsError,
    "AccessControlException": PermissionError,
}


class WebHdfs(FileSystem):
    """The `FileSystem` of one NameNode's web address."""

    def __init__(self, authority: str) -> None:
        self._authority = authority if ":" in authority else f"{authority}:9870"

    def info(self, path: str) -> Info | None:
        with contextlib.suppress(FileNotFoundError):
            return _info(posixpath.basename(path), json.loads(self._call("GET", path, "GETFILESTATUS"))["FileStatus"])
        return None

    def list(self, path: str) -> list[Info]:
        with contextlib.suppress(FileNotFoundError):
            statuses = json.loads(self._call("GET", path, "LISTSTATUS"))["FileStatuses"]["FileStatus"]
            return [_info(status["pathSuffix"], status) for status in statuses]
        return []

    def open(self, path: str) -> BinaryIO:
        size = json.loads(self._call("GET", path, "GETFILESTATUS"))["FileStatus"]["length"]
        raw = RangedFile(lambda offset, length: self._call("GET", path, "OPEN", offset=offset, length=length), size)
        return io.BufferedReader(raw, 256 * 1024)

    def write(self, path: str, content: Content, *, exclusive: bool) -> None:
        partial = partial_path(path)
        try:
            self._upload(partial, content)
            self._call("PUT", partial, "RENAME", destination=path, renameoptions="NONE" if exclusive else "OVERWRITE")
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(partial)
            raise

    def rename(self, source: str, target: str) -> None:
        # Without options, a rename that fails answers "false" and raises nothing.
        self._call("PUT", source, "RENAME", destination=target, renameoptions="NONE")

    def remove(self, path: str) -> None:
        self._call("DELETE", path, "DELETE", recursive="true")

    def resolve(self, path: str) -> str:
        return path

    def _upload(self, path: str, content: Content) -> None:
        datanode = json.loads(self._call("PUT", path, "CREATE", noredirect="true"))["Location"]
        datanode = quote(datanode, safe=string.punctuation)  # The NameNode escapes only ASCII.
        body = content if isinstance(content, bytes) else chunks(content)
        self._send(urllib.request.Request(datanode, body, {"Content-Type": "application/octet-stream"}, method="PUT"))

    def _call(self, method: str, path: str, operation: str, **options: object) -> bytes:
        query = urlencode({"op": operation, "user.name": hadoop_user(), **options}, quote_via=quote)
        url = f"http://{self._authority}/webhdfs/v1{quote(path)}?{query}"
        return self._send(urllib.request.Request(url, method=method))

    def _send(self, request: urllib.request.Request) -> bytes:
        try:
            with urllib.request.urlopen(request, timeout=120) as reply:
                return bytes(reply.read())
        except urllib.error.HTTPError as error:
            try:
                remote = json.load(error)["RemoteException"]
            except (ValueError, KeyError):
                hint = " Use hdfs:// on a secured cluster." if error.code == 401 else ""
                raise OSError(f"webhdfs://{self._authority} answered {error.code} {error.reason}.{hint}") from None
            kind = _ERRORS.get(remote["exception"], OSError)
            raise kind(f"webhdfs://{self._authority}: {remote['message'].splitlines()[0]}") from None
        except urllib.error.URLError as error:
            raise OSError(f"Cannot reach webhdfs://{self._authority}: {error.reason}") from None


def _info(name: str, status: dict[str, Any]) -> Info:
    return Info(name, status["type"] == "DIRECTORY", status["length"], status["modificationTime"])
