"""The driver's server for one attempt: the rendezvous store, and a link to each task.

It speaks TLS, and only to holders of the attempt's certificate. That reaches the tasks through Spark, in clear where
Spark does not encrypt. So nothing that arrives here is trusted to be more than data.
"""

from __future__ import annotations

import asyncio
import functools
import queue
import secrets
import types
import typing
from http import HTTPStatus
from typing import Any, NoReturn

from sparkdl_sync.cluster.launch import roll_call
from sparkdl_sync.cluster.launch.channel import decode, encode
from sparkdl_sync.cluster.launch.control import Cleared, Disconnected
from sparkdl_sync.cluster.launch.http_server import HttpRequest, HttpServer, reply
from sparkdl_sync.cluster.launch.link import HubAddress, keep_alive
from sparkdl_sync.cluster.launch.store import Store
from sparkdl_sync.engine.comm import network
from sparkdl_sync.engine.comm.certificates import Certificate
from sparkdl_sync.runs.messages import AttemptStarted, Ended, Event, Interrupted, Message, TimesMeasured

_NOT_FROM_TASKS = (Cleared, Disconnected, AttemptStarted, TimesMeasured, Interrupted, Ended)


class Hub:
    """Serves from the moment that it is made. Tasks' messages arrive in `inbox`, each with its sender's rank."""

    def __init__(self, bind: str, advertised: str, ports: range = network.ANY_PORT, workers: int = 1) -> None:
        certificate = Certificate.new()
        listener = network.listen(bind, ports, backlog=4096)
        self.address = HubAddress(advertised, listener.getsockname()[1], secrets.token_hex(16), certificate)
        self.inbox: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()
        self._workers = workers
        self.roll_call = roll_call.RollCall()
        self._store = Store()
        self._links: dict[int, asyncio.StreamWriter] = {}
        self._server = HttpServer(listener, self.address.secret, self._answer, certificate.context(server=True))

    def put(self, key: str, value: bytes) -> None:
        """Publish a value for the workers."""
        self._server.call_soon(lambda: self._store.put(key, value))

    def send(self, rank: int, message: Message) -> None:
        """Send a message to a task, if it is still there."""

        def write() -> None:
            if rank in self._links and not self._links[rank].is_closing():
                self._links[rank].write(encode(message))

        self._server.call_soon(write)

    def close(self) -> None:
        """End every link. A task ends its worker when its link ends."""
        self._server.close()

    async def _answer(self, request: HttpRequest) -> bytes | None:
        if request.method != "POST":
            return await self._store.answer(request)
        if request.key == roll_call.KEY:
            return await self.roll_call.answer(request)
        rank = int(request.key.removeprefix("link/"))
        if rank in self._links or rank not in range(len(self.roll_call.seated) or self._workers):
            raise ValueError(f"No link is awaited for the rank {rank}.")
        self._links[rank] = request.writer
        self.roll_call.links += 1
        try:
            request.writer.write(reply(HTTPStatus.OK))
            if connection := request.writer.get_extra_info("socket"):
                keep_alive(connection)
            await self._read_link(rank, request.reader)
        except ValueError:
            raise EOFError from None  # No task would send that line.
        finally:
            self.inbox.put((rank, Disconnected(rank)))

    async def _read_link(self, rank: int, reader: asyncio.StreamReader) -> NoReturn:
        """Pass on a task's messages, and raise EOFError when its link ends."""
        secret = self.address.secret.encode()
        while True:
            # Horovod has the secret in its environment, and may print it.
            line = (await _read_line(reader)).replace(secret, b"[secret]")
            self.inbox.put((rank, _screened(line, rank)))


async def _read_line(reader: asyncio.StreamReader) -> bytes:
    """Read a line of any length. One may hold all that a user's function returns."""
    pieces: list[bytes] = []
    while True:
        try:
            return b"".join([*pieces, await reader.readuntil(b"\n")])
        except asyncio.LimitOverrunError as overrun:
            pieces.append(await reader.readexactly(overrun.consumed))


def _screened(line: bytes, rank: int) -> Message:
    """Give the message in a line from the task of `rank`. Raise ValueError if no such task would send it."""
    message = decode(line)
    name = type(message).__name__
    if isinstance(message, _NOT_FROM_TASKS) or type(message) is Event:
        raise ValueError(f"{name} is not a task's to send.")
    annotations = _annotations(name)
    for field, value in vars(message).items():
        if not _is_of_type(value, annotations[field]):
            raise ValueError(f"{name}.{field} has the wrong type.")
    if getattr(message, "rank", rank) != rank:
        raise ValueError(f"{name} is about another rank than {rank}.")
    return message


@functools.cache
def _annotations(name: str) -> dict[str, Any]:
    return typing.get_type_hints(Message.types[name])


def _is_of_type(value: Any, annotation: Any) -> bool:
    """Tell whether a value from JSON suits an annotation."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is types.UnionType:
        return any(_is_of_type(value, option) for option in arguments)
    if origin is list:
        return isinstance(value, list) and all(_is_of_type(item, arguments[0]) for item in value)
    if origin is tuple:
        return isinstance(value, list) and len(value) == len(arguments) and all(map(_is_of_type, value, arguments))
    if origin is dict:
        return isinstance(value, dict) and all(_is_of_type(item, arguments[1]) for item in value.values())
    if annotation is float:
        return isinstance(value, int | float)
    return annotation is Any or isinstance(value, annotation)
