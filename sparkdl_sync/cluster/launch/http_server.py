"""A small HTTP server that answers only requests whose path starts with a secret, over TLS if it is given that.

It speaks as much HTTP as Horovod's client and our own do: a body has a Content-Length, and a connection ends after one
request unless that asks to keep it.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import re
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus

MAX_BODY_BYTES = 16 * 2**20
# The limits of the connections that have not yet shown the secret.
MAX_UNPROVEN = 128
MAX_HEAD_BYTES = 4096
HEAD_SECONDS = 10
KEEP_ALIVE = b"Connection: keep-alive"
END_OF_HEAD = b"\r\n\r\n"

_BODY_SECONDS = 60
_REQUEST_LINE = re.compile(rb"([A-Z]+) /([^/ ]*)/([!-~]*) HTTP/1\.[01]\r\n")
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class HttpRequest:
    """A request that has shown the secret. The streams are for a handler that keeps the connection."""

    method: str
    key: str  # the path after the secret, still quoted
    query: str
    body: bytes
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


# It gives the body of the reply, or None for "not found". A ValueError refuses the request.
Handler = Callable[[HttpRequest], Awaitable[bytes | None]]


class HttpServer:
    """Serves on an event loop in one thread, from the moment that it is made. It takes the listener over."""

    def __init__(
        self, listener: socket.socket, secret: str, handler: Handler, tls: ssl.SSLContext | None = None
    ) -> None:
        self._listener = listener
        self._secret = secret.encode()
        self._handler = handler
        self._tls = tls
        self._connections: set[asyncio.Task[None]] = set()  # The loop itself holds tasks only weakly.
        self._unproven: list[asyncio.Task[None]] = []  # oldest first
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit this.
        if hasattr(socket, "TCP_DEFER_ACCEPT"):
            # A connection that sends nothing is then never among those that wait unproven.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, HEAD_SECONDS)
        self._thread = threading.Thread(target=self._run, name="http server", daemon=True)
        self._thread.start()

    def call_soon(self, function: Callable[[], object]) -> None:
        """Call a function in the server's thread, unless the server has closed."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function)

    def close(self) -> None:
        """Stop listening, and end every connection."""
        self.call_soon(self._closing.set)
        self._thread.join()

    def _run(self) -> None:
        with self._listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve_until_closed())

    async def _serve_until_closed(self) -> None:
        accepting = asyncio.create_task(self._accept())
        await self._closing.wait()
        accepting.cancel()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await self._loop.sock_accept(self._listener)
            except OSError:
                await asyncio.sleep(0.05)  # The process may be out of descriptors for a while.
                continue
            task = asyncio.create_task(self._serve(connection))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)
            self._unproven.append(task)
            await asyncio.sleep(0)  # The earlier connections get their turn to prove themselves.
            if len(self._unproven) > MAX_UNPROVEN:
                # Refusing the newest instead would let idle connections keep the workers out.
                self._unproven.pop(0).cancel()

    async def _serve(self, connection: socket.socket) -> None:
        """Serve one connection. Its errors are not logged, because they may quote the secret."""
        with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError), contextlib.ExitStack() as unless_closed:
            try:
                async with asyncio.timeout(HEAD_SECONDS):
                    reader, writer = await self._open_streams(connection)
                    unless_closed.callback(_end, writer)
                    head = await reader.readuntil(END_OF_HEAD)
            finally:
                if (task := asyncio.current_task()) in self._unproven:
                    self._unproven.remove(task)
            while await self._respond(head, reader, writer):
                head = await reader.readuntil(END_OF_HEAD)
            writer.close()
            await asyncio.wait_for(writer.wait_closed(), _BODY_SECONDS)
            unless_closed.pop_all()

    async def _open_streams(self, connection: socket.socket) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader = asyncio.StreamReader(MAX_HEAD_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await self._loop.connect_accepted_socket(lambda: protocol, connection, ssl=self._tls)
        return reader, asyncio.StreamWriter(transport, protocol, reader, self._loop)

    async def _respond(self, head: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """Answer one request, and tell whether another may follow it."""
        line = _REQUEST_LINE.match(head)
        if line is None or not hmac.compare_digest(line[2], self._secret):
            writer.write(reply(HTTPStatus.FORBIDDEN))
            return False
        key, _, query = line[3].decode().partition("?")
        request = HttpRequest(line[1].decode(), key, query, await _read_body(head, reader), reader, writer)
        try:
            body = await self._handler(request)
        except ValueError:
            writer.write(reply(HTTPStatus.BAD_REQUEST))
            return False
        writer.write(reply(HTTPStatus.NOT_FOUND) if body is None else reply(HTTPStatus.OK, body))
        return KEEP_ALIVE in head


def reply(status: HTTPStatus, body: bytes = b"") -> bytes:
    """Give the bytes of a reply."""
    return f"HTTP/1.0 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


async def _read_body(head: bytes, reader: asyncio.StreamReader) -> bytes:
    header = _CONTENT_LENGTH.search(head)
    length = int(header[1]) if header else 0
    if length > MAX_BODY_BYTES:
        raise ConnectionAbortedError(f"A body of {length} bytes is too large.")
    async with asyncio.timeout(_BODY_SECONDS):
        return await reader.readexactly(length)


def _end(writer: asyncio.StreamWriter) -> None:
    """End a connection at once. Closing alone would not end one that a forked process has inherited."""
    if connection := writer.get_extra_info("socket"):
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
    writer.transport.abort()
