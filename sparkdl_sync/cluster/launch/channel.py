"""JSON messages over a socket, one a line."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
from collections.abc import Iterator

from sparkdl_sync.runs.events import Event


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: Event) -> None:
        """A closed peer is not an error here: whoever reads the channel sees it end."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def __iter__(self) -> Iterator[Event]:
        with contextlib.suppress(OSError):
            for line in self._lines:
                if line.endswith(b"\n"):
                    yield json.loads(line)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self._connection.close()
