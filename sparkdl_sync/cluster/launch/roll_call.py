"""Where tasks that start one by one wait until the driver has made a gang of them.

A task keeps its request open while it waits, so the driver sees at once when one has gone.
"""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import json
import ssl
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any

from sparkdl_sync.cluster.launch.http_server import HttpRequest
from sparkdl_sync.cluster.launch.link import HubAddress, connected, keep_alive
from sparkdl_sync.record import Record
from sparkdl_sync.schedule.ranks import RankInfo, assign_ranks

KEY = "roll-call"


class Arrival(Record):
    task: int  # Its retries and speculative copies have the same number.
    host: str
    executor: str


class RollCall:
    """The driver's side. `answer` runs in the hub's thread, and the rest in the driver's."""

    def __init__(self) -> None:
        self._waiting: dict[Future[bytes | None], Arrival] = {}
        self.seated: set[int] = set()
        self._bystanders: set[Future[bytes | None]] = set()  # those that were waiting when the gang was seated
        self.links = 0
        self._is_over = False

    async def answer(self, request: HttpRequest) -> bytes | None:
        """Hold a task's request until it has a place, is sent away or has gone."""
        arrival = Arrival.model_validate_json(request.body)
        reply: Future[bytes | None] = Future()
        if self._is_over and arrival.task not in self.seated:
            return None
        self._waiting[reply] = arrival
        if connection := request.writer.get_extra_info("socket"):
            keep_alive(connection)
        hung_up = asyncio.ensure_future(_until_closed(request.reader))
        try:
            outcomes: list[asyncio.Future[Any]] = [hung_up, asyncio.wrap_future(reply)]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            return reply.result() if reply.done() else None
        finally:
            hung_up.cancel()
            self._waiting.pop(reply, None)

    def waiting(self, left_out: Collection[str] = ()) -> list[Arrival]:
        """List the tasks that could be given a place, each once."""
        arrivals = [each for each in list(self._waiting.values()) if each.executor not in left_out]
        return list({each.task: each for each in arrivals if each.task not in self.seated}.values())

    def lost(self) -> int:
        """Count the tasks that have come again since they were seated, while some rank is yet to open its link."""
        newcomers = [arrival for reply, arrival in list(self._waiting.items()) if reply not in self._bystanders]
        return len(self.seated & {arrival.task for arrival in newcomers}) if self.links < len(self.seated) else 0

    def seat(self, members: Sequence[Arrival]) -> None:
        """Give these tasks their ranks. No other ever gets one."""
        self._bystanders = set(self._waiting.copy())
        self.seated = {member.task for member in members}
        hosts = [member.host for member in members]
        places = {id(member): place for place, member in enumerate(members)}
        for reply, arrival in list(self._waiting.items()):
            if id(arrival) in places:
                self._send(reply, json.dumps([hosts, places[id(arrival)]]).encode())

    def dismiss(self) -> None:
        """Let the spare tasks go. A seated task's copy stays, or Spark would take its result for the other's."""
        self._is_over = True
        for reply, arrival in list(self._waiting.items()):
            if arrival.task not in self.seated:
                self._send(reply, None)

    def _send(self, reply: Future[bytes | None], body: bytes | None) -> None:
        self._waiting.pop(reply, None)
        reply.set_result(body)


async def _until_closed(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(OSError):
        await reader.read(1)


def await_place(hub: HubAddress, arrival: Arrival) -> RankInfo | None:
    """Report to the driver, and wait for a place in the gang. Give None if there is none for this task."""
    body = arrival.model_dump_json().encode()
    head = f"POST /{hub.secret}/{KEY} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"

    def request(connection: ssl.SSLSocket) -> bytes:
        with connection, http.client.HTTPResponse(connection) as response:
            connection.sendall(head.encode() + body)
            connection.settimeout(None)
            response.begin()
            return response.read()

    if not (answer := connected(hub, arrival.host, request)):
        return None
    hosts, place = json.loads(answer)
    return assign_ranks(hosts)[int(place)]
