"""What a worker process knows about where it runs. It imports no torch, so launchers can build one."""

from __future__ import annotations

import http.client
import time
from dataclasses import dataclass, field
from urllib.parse import quote

from sparkdl_sync.schedule.ranks import RankInfo

JOIN_SECONDS = 600
# Longer than any wait that the watchdog excuses, so that it speaks first.
EXCHANGE_SECONDS = 2 * 3600
# The driver sets this key of the rendezvous store to ask rank 0 for a pause.
PAUSE = "pause"


@dataclass(frozen=True)
class Rendezvous:
    """The driver's key-value store for one attempt. The secret is the first part of every path."""

    host: str
    port: int
    secret: str = field(repr=False)

    def put(self, key: str, value: bytes) -> None:
        """Publish a value for the other workers."""
        self._request("PUT", key, value)

    def add(self, key: str, amount: int) -> int:
        """Add to a counter that starts at 0, and give its new value."""
        return int(self._request("PATCH", key, str(amount).encode()) or 0)

    def peek(self, key: str) -> bytes | None:
        """Give a key's value, or None if nobody has put it yet."""
        return self._request("GET", key)

    def get(self, key: str, seconds: float = JOIN_SECONDS) -> bytes:
        """Wait until another worker has put the key."""
        deadline = time.monotonic() + seconds
        pause = 0.005
        while (value := self.peek(key)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"No worker published '{key}' within {seconds} s.")
            time.sleep(pause)
            pause = min(pause * 1.2, 0.25)
        return value

    def _request(self, method: str, key: str, body: bytes | None = None) -> bytes | None:
        connection = http.client.HTTPConnection(self.host, self.port, timeout=60)
        try:
            connection.request(method, f"/{self.secret}/{quote(key)}", body)
            response = connection.getresponse()
            return response.read() if response.status == http.client.OK else None
        finally:
            connection.close()


@dataclass(frozen=True)
class Placement:
    rank_info: RankInfo
    rendezvous: Rendezvous
    address: str  # this host's own, on `interface`
    interface: str
    ports: range  # on which this worker may listen
    cores: int
    gpus: tuple[str, ...]  # assigned to this worker
    cuda: bool  # whether it computes on them
