"""Makes the requests of HDFS's REST interface, and turns every failure into an OSError. Simple authentication only."""

from __future__ import annotations

import http.client
import json
import string
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import quote, urlencode

from sparkdl_sync.storage.deadlines import SilenceError
from sparkdl_sync.storage.filesystem import Content, chunks
from sparkdl_sync.storage.hadoop_settings import hadoop_user
from sparkdl_sync.storage.namenodes import BELOW_A_FILE

_ERRORS = {
    "FileNotFoundException": FileNotFoundError,
    "FileAlreadyExistsException": FileExistsError,
    "AccessControlException": PermissionError,
}
_TIMEOUT_SECONDS = 120


class _RedirectError(OSError):
    """The server names another address. urllib follows that by itself only for a read."""

    def __init__(self, server: str, location: str) -> None:
        super().__init__(f"{server} sends the request on to {location}. Use that server's address.")
        self.location = location


class WebHdfsClient:
    """A client of a NameNode's web address, or of an HttpFS gateway."""

    def __init__(self, authority: str) -> None:
        self._authority = authority if ":" in authority else f"{authority}:9870"
        self.name = f"webhdfs://{self._authority}"

    def call(self, method: str, path: str, operation: str, **options: object) -> bytes:
        """Ask for an operation on a path, and give the body of the reply."""
        query = urlencode({"op": operation, "user.name": hadoop_user(), **options}, quote_via=quote)
        url = f"http://{self._authority}/webhdfs/v1{quote(path)}?{query}"
        return self._send(urllib.request.Request(url, method=method))

    def ask(self, method: str, path: str, operation: str, field: str, **options: object) -> Any:
        """Ask for an operation, and give one field of its JSON reply. An empty reply gives None."""
        body = self.call(method, path, operation, **options)
        try:
            return json.loads(body)[field] if body else None
        except (ValueError, KeyError, TypeError):
            raise self._not_webhdfs(operation) from None

    def upload(self, path: str, content: Content, **options: object) -> None:
        """Make a new file, and its parent folders."""
        try:
            self.call("PUT", path, "CREATE", **options)
        except _RedirectError as redirect:
            location = quote(redirect.location, safe=string.punctuation, encoding="latin-1")
        else:
            raise self._not_webhdfs("CREATE")
        body = content if isinstance(content, bytes) else chunks(content)
        self._send(urllib.request.Request(location, body, {"Content-Type": "application/octet-stream"}, method="PUT"))

    def _send(self, request: urllib.request.Request) -> bytes:
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
                return bytes(reply.read())
        except urllib.error.HTTPError as error:
            with error:
                raise self._refusal(error) from None
        except urllib.error.URLError as error:
            raise OSError(f"Cannot reach {self.name}: {error.reason}") from None
        except TimeoutError:
            raise SilenceError(f"{self.name} did not answer within {_TIMEOUT_SECONDS} s.") from None
        except (http.client.HTTPException, ConnectionError) as error:
            raise OSError(f"The reply of {self.name} was cut short or garbled: {error!r}") from None

    def _refusal(self, error: urllib.error.HTTPError) -> OSError:
        if error.code == http.HTTPStatus.TEMPORARY_REDIRECT and "Location" in error.headers:
            return _RedirectError(self.name, error.headers["Location"])
        try:
            remote = json.load(error)["RemoteException"]
            kind = _ERRORS.get(remote["exception"], OSError)
        except (ValueError, KeyError, TypeError, http.client.HTTPException):
            hint = " Use hdfs:// on a secured cluster." if error.code == http.HTTPStatus.UNAUTHORIZED else ""
            return OSError(f"{self.name} answered {error.code} {error.reason}.{hint}")
        reason = (remote.get("message") or remote["exception"]).partition("\n")[0]
        if kind is PermissionError and BELOW_A_FILE in reason:
            kind = NotADirectoryError
        return kind(f"{self.name}: {reason}")

    def _not_webhdfs(self, operation: str) -> OSError:
        return OSError(
            f"{self.name} did not answer {operation} as WebHDFS does. "
            "Give the web port of a NameNode (usually 9870) or of HttpFS (usually 14000)."
        )
