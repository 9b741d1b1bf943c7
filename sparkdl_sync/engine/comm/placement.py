"""What a worker process knows about where it runs. It imports no torch, so launchers can build one."""

from __future__ import annotations

import http.client
import time
from dataclasses import dataclass, field
from urllib.parse import quote

from sparkdl_sync.engine.comm.certificates import Certificate
from sparkdl_sync.runs.traffic import Site
from sparkdl_sync.schedule.ranks import RankInfo

JOIN_SECONDS = 600
# The store holds a request for an absent key until the key is put, for at most this long.
HOLD_SECONDS = 30
# Longer than any wait that the watchdog excuses, so that it speaks first.
EXCHANGE_SECONDS = 2 * 3600
# The driver sets this key of the rendezvous store to ask rank 0 for a pause.
PAUSE = "pause"


class RendezvousError(ConnectionError):
    """The driver's store did not answer, or an awaited key never came. The network or a peer has failed."""


@dataclass(frozen=True)
class Rendezvous:
    """The driver's key-value store for one attempt, through a proxy on loopback. Every path starts with the secret."""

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
        return self._request("GET", key, query="wait=0")

    def get(self, key: str, seconds: float = JOIN_SECONDS) -> bytes:
        """Wait until another worker has put the key."""
        deadline = time.monotonic() + seconds
        while True:
            wait = min(HOLD_SECONDS, deadline - time.monotonic())
            if (value := self._request("GET", key, query=f"wait={wait:.3f}")) is not None:
                return value
            if time.monotonic() >= deadline:
                raise RendezvousError(f"No worker published '{key}' within {seconds} s.")

    def _request(self, method: str, key: str, body: bytes | None = None, query: str = "") -> bytes | None:
        connection = http.client.HTTPConnection(self.host, self.port, timeout=HOLD_SECONDS + 60)
        try:
            connection.request(method, f"/{self.secret}/{quote(key)}?{query}", body)
            response = connection.getresponse()
            if response.status not in (http.client.OK, http.client.NOT_FOUND):
                raise http.client.HTTPException(response.reason)
            return response.read() if response.status == http.client.OK else None
        except (OSError, http.client.HTTPException) as error:
            raise RendezvousError(f"The driver's store did not answer about '{key}': {error}") from None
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
    certificate: Certificate
    site: Site
