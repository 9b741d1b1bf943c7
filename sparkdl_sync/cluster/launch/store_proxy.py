"""Stands in for the driver's store beside each worker, so that the driver is not asked about every pair of ranks.

To connect a mesh, Gloo makes up to three requests for each peer. Horovod connects every rank to every other twice, and
each of its values holds an address for every peer. For 256 ranks that is 380,000 requests and 9 GB. A proxy fetches a
mesh's values in a few compressed batches, and answers its worker from those. It also adds TLS, which Horovod's client
lacks.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from http import HTTPStatus

from sparkdl_sync.cluster.launch.http_server import END_OF_HEAD, KEEP_ALIVE, HttpRequest, HttpServer
from sparkdl_sync.cluster.launch.link import HubAddress, keep_alive
from sparkdl_sync.cluster.launch.store import read_batch, scope_of
from sparkdl_sync.engine.comm import network
from sparkdl_sync.engine.comm.placement import Rendezvous

# The keys of Horovod's meshes and of torch's. Each is put only once, so a copy cannot be stale.
_MESH_KEY = re.compile(r"(horovod[^/]*/[^/]+|torch/.*/cpu/+\d+)/(rank_)?\d+")
_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 10
_RETRY_SECONDS = 0.5
_ANSWERED = (HTTPStatus.OK, HTTPStatus.NOT_FOUND)

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class _Mesh:
    """What a proxy has fetched of one scope."""

    generation: int = 0  # Horovod uses a scope again for a process set that is removed and added again.
    fetched: int = 0
    compressed: dict[str, bytes] = field(default_factory=dict)


class StoreProxy:
    """Serves one task and its worker on loopback, at `rendezvous`. It passes on all keys but a mesh's."""

    def __init__(self, hub: HubAddress) -> None:
        self._hub = hub
        self._tls = hub.certificate.context(server=False)
        self._idle: list[_Streams] = []
        self._meshes: dict[str, _Mesh] = defaultdict(_Mesh)
        listener = network.listen(_LOOPBACK, network.ANY_PORT)
        self.rendezvous = Rendezvous(_LOOPBACK, listener.getsockname()[1], hub.secret)
        self._server = HttpServer(listener, hub.secret, self._answer)

    def close(self) -> None:
        """Stop serving."""
        self._server.call_soon(self._close_idle)
        self._server.close()

    async def _answer(self, request: HttpRequest) -> bytes | None:
        if not _MESH_KEY.fullmatch(request.key):
            return await self._ask_driver(request.method, f"{request.key}?{request.query}", request.body)
        scope = scope_of(request.key)
        mesh = self._meshes[scope]
        key = f"{mesh.generation}/{request.key}"
        match request.method:
            case "PUT":
                return await self._ask_driver("PUT", key, zlib.compress(request.body))
            case "GET":
                if key not in mesh.compressed:
                    await self._fetch(mesh, key, request.query)
                return zlib.decompress(mesh.compressed[key]) if key in mesh.compressed else None
            case "DELETE":  # This is Horovod's sign that the mesh is connected.
                self._meshes[scope] = _Mesh(mesh.generation + 1)
                return b""
        raise ValueError(f"A mesh has no method {request.method}.")

    async def _fetch(self, mesh: _Mesh, key: str, query: str) -> None:
        """Wait for a key, and keep it with all else that is new in its scope."""
        skipped = mesh.fetched
        batch = await self._ask_driver("GET", f"{key}?skip={skipped}&{query}")
        entries = list(read_batch(batch or b""))
        mesh.compressed.update(entries)
        mesh.fetched = max(mesh.fetched, skipped + len(entries))

    async def _ask_driver(self, method: str, target: str, body: bytes = b"") -> bytes | None:
        """Make a request of the driver's store, and give the body of the reply, or None for "not found"."""
        status, reply = await self._exchange(self._request(method, target, body))
        if status not in _ANSWERED:
            raise ValueError(f"The driver answered with the status {status}.")
        return reply if status == HTTPStatus.OK else None

    def _request(self, method: str, target: str, body: bytes = b"") -> bytes:
        head = f"{method} /{self._hub.secret}/{target} HTTP/1.0\r\nContent-Length: {len(body)}\r\n"
        return head.encode() + KEEP_ALIVE + END_OF_HEAD + body

    async def _exchange(self, request: bytes) -> tuple[int, bytes]:
        """Send a request, and keep its connection for the next, because a handshake costs the driver far more."""
        reader, writer = await self._connection()
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(writer.transport.abort)
            writer.write(request)
            status, reply = await _read_reply(reader)
            if status in _ANSWERED:
                unless_kept.pop_all()
                self._idle.append((reader, writer))
            return status, reply

    async def _connection(self) -> _Streams:
        """Give a connection to the driver, however long that takes, unless the driver has ended the attempt.

        Horovod would abort its process after three failed requests, and a fault of the network would look like a crash.
        """
        while self._idle:
            reader, writer = self._idle.pop()
            if not writer.is_closing():
                return reader, writer
        while True:
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    return await self._connect()
            except ConnectionRefusedError:
                raise
            except (OSError, EOFError):
                await asyncio.sleep(_RETRY_SECONDS)

    async def _connect(self) -> _Streams:
        reader, writer = await asyncio.open_connection(self._hub.host, self._hub.port, ssl=self._tls)
        with contextlib.ExitStack() as unless_admitted:
            unless_admitted.callback(writer.transport.abort)
            # A client's handshake ends before the hub has let it in, so the first request is one that can be repeated.
            writer.write(self._request("GET", "?wait=0"))
            keep_alive(writer.get_extra_info("socket"))
            await _read_reply(reader)
            unless_admitted.pop_all()
        return reader, writer

    def _close_idle(self) -> None:
        for _, writer in self._idle:
            writer.transport.abort()


async def _read_reply(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    """Give the status and the body of the driver's next reply."""
    status_line, length_line = (await reader.readuntil(END_OF_HEAD)).splitlines()[:2]
    return int(status_line.split()[1]), await reader.readexactly(int(length_line.split()[1]))
