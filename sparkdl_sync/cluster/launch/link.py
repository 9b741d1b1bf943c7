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
from typing import Any

from sparkdl_sync.cluster.launch.http_server import reply
from sparkdl_sync.engine.comm.certificates import Certificate
from sparkdl_sync.errors import LaunchError
from sparkdl_sync.schedule.ranks import RankInfo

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
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            return _request_link(hub, rank_info.rank)
        except OSError as error:
            # The hub drops the oldest handshakes when very many come at once.
            is_dropped = isinstance(error, ConnectionResetError | BrokenPipeError | ssl.SSLEOFError)
            if not is_dropped or time.monotonic() > deadline:
                raise LaunchError(
                    f"The task on {rank_info.host} cannot reach the driver at {hub.host}:{hub.port} ({error}). "
                    "Set spark.driver.host to an address that executors can reach, and open the driver's ports to them."
                ) from None
        time.sleep(_RETRY_SECONDS)


def _request_link(hub: HubAddress, rank: int) -> Link | None:
    accepted = reply(HTTPStatus.OK)
    tls = hub.certificate.context(server=False)
    with contextlib.ExitStack() as unless_linked:
        plain = socket.create_connection((hub.host, hub.port), _CONNECT_SECONDS)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = unless_linked.enter_context(tls.wrap_socket(plain))
        connection.sendall(f"POST /{hub.secret}/link/{rank} HTTP/1.0\r\n\r\n".encode())
        # A reply is one record of TLS, so it comes whole.
        if not (answer := connection.recv(len(accepted))):
            raise ConnectionResetError("The driver closed the connection.")
        if answer != accepted:
            return None
        keep_alive(connection)
        link = Link(connection)
        unless_linked.pop_all()
        return link


def keep_alive(connection: socket.socket) -> None:
    """Notice within about two minutes that the other host has gone without closing."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
