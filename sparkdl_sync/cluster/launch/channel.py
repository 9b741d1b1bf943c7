"""Carries messages over a socket, as one line of JSON each."""

from __future__ import annotations

import base64
import contextlib
import json
import pickle
import socket
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import cloudpickle

from sparkdl_sync.runs.messages import Message

if TYPE_CHECKING:
    from sparkdl_sync.cluster.launch.link import Link


class Channel:
    """One end of a connection. Any thread may send, and one iterates over what arrives until the connection ends."""

    def __init__(self, connection: socket.socket | Link) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        """Send a message. A closed peer is not an error here, because whoever reads the channel sees it end."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(encode(message))

    def __iter__(self) -> Iterator[Message]:
        with contextlib.suppress(OSError, ValueError):
            for line in self._lines:
                if line.endswith(b"\n"):
                    yield decode(line)

    def close(self) -> None:
        """End the connection, and with it the iteration at both ends."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self._connection.close()


def encode(message: Message) -> bytes:
    """Give the line that stands for a message."""
    return json.dumps([type(message).__name__, vars(message)]).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Give the message that a line stands for, or raise ValueError."""
    try:
        name, fields = json.loads(line)
        return Message.types[name](**fields)
    except (TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"The line is no message: {error!r}") from None


def pack(value: object) -> str:
    """Pickle a job or its result, which may be any object, into text that a message can hold."""
    return base64.b64encode(cloudpickle.dumps(value)).decode()


def unpack(text: str) -> Any:
    """Undo `pack`. This runs code, so never give it text on the hub's word alone."""
    return pickle.loads(base64.b64decode(text))
