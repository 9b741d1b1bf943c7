"""A task's end of its link to the driver's hub."""

from __future__ import annotations

import contextlib
import io
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, TypeVar

from sparkdl_sync.cluster.launch.http_server import reply
from sparkdl_sync.engine.comm.certificates import Certificate
from sparkdl_sync.errors import LaunchError
from sparkdl_sync.schedule.ranks import RankInfo

T = TypeVar("T")
_CONNECT_SECONDS = 20
_RETRY_SECONDS = 0.2
_PIECE_BYTES = 2**16


@dataclass(frozen=True)
class HubAddress:
    """Where the driver's hub listens, and what lets a task in."""

    host: str
    port: int
    secret: str = field(repr=False)
    certificate: Certificate


class Link(io.RawIOBase):
    """A TLS connection that one thread may read while another writes. OpenSSL allows only one call at a time."""

    def __init__(self, connection: ssl.SSLSocket) -> None:
        self._connection = connection
        self._calling = threading.Lock()
        self.own_address: str = connection.getsockname()[0]
        self.driver_address: str = connection.getpeername()[0]
        connection.setblocking(False)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._when_ready(self._connection.recv_into, buffer)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._when_ready(self._connection.send, rest[:_PIECE_BYTES]) :]

    def shutdown(self, how: int) -> None:
        # A TLS socket sends in clear after this, so no write may come between its two steps.
        with self._calling:
            self._connection.shutdown(how)

    def close(self) -> None:
        with self._calling:
            self._connection.close()
        super().close()

    def _when_ready(self, call: Callable[[Any], int], buffer: Any) -> int:
        """Make a call that does not block, and wait for the socket as often as it asks."""
        while True:
            poller = select.poll()
            with self._calling:
                try:
                    return call(buffer)
                except ssl.SSLWantReadError:
                    poller.register(self._connection, select.POLLIN)
                except ssl.SSLWantWriteError:
                    poller.register(self._connection, select.POLLOUT)
            poller.poll()


def open_link(hub: HubAddress, rank_info: RankInfo) -> Link | None:
    """Connect a task to the hub, for messages in both directions. Give None if the hub awaits no such task."""
    accepted = reply(HTTPStatus.OK)

    def request(connection: ssl.SSLSocket) -> Link | None:
        connection.sendall(f"POST /{hub.secret}/link/{rank_info.rank} HTTP/1.0\r\n\r\n".encode())
        # A reply is one record of TLS, so it comes whole.
        if not (answer := connection.recv(len(accepted))):
            raise ConnectionResetError("The driver closed the connection.")
        if answer == accepted:
            return Link(connection)
        connection.close()
        return None

    return connected(hub, rank_info.host, request)


def connected(hub: HubAddress, host: str, begin: Callable[[ssl.SSLSocket], T]) -> T:
    """Connect from a task on `host`, and give the result of `begin`, which then owns the connection."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            with contextlib.ExitStack() as unless_begun:
                plain = socket.create_connection((hub.host, hub.port), _CONNECT_SECONDS)
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                keep_alive(plain)
                result = begin(unless_begun.enter_context(hub.certificate.context(server=False).wrap_socket(plain)))
                unless_begun.pop_all()
                return result
        except OSError as error:
            # The hub drops the oldest handshakes when very many come at once.
            is_dropped = isinstance(error, ConnectionResetError | BrokenPipeError | ssl.SSLEOFError)
            if not is_dropped or time.monotonic() > deadline:
                raise LaunchError(
                    f"The task on {host} cannot reach the driver at {hub.host}:{hub.port} ({error}). "
                    "Set spark.driver.host to an address that executors can reach, and open the driver's ports to them."
                ) from None
        time.sleep(_RETRY_SECONDS)


def keep_alive(connection: socket.socket) -> None:
    """Notice within about two minutes that the other host has gone without closing."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
