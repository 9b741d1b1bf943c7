"""The driver's server for one attempt: the rendezvous store, and a link to each task.

Every request's path starts with the attempt's secret. Horovod's own server has no such check.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import queue
import secrets
import socket
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from sparkdl_sync.engine.comm import network
from sparkdl_sync.engine.comm.placement import RECEIPTS, Rendezvous
from sparkdl_sync.runs.events import Event

_MAX_VALUE_BYTES = 16 * 2**20


class Hub(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, bind: str, advertised: str, ports: range = network.ANY_PORT) -> None:
        self.socket = network.listen(bind, ports, backlog=4096)
        socketserver.BaseServer.__init__(self, self.socket.getsockname(), _Handler)
        self.rendezvous = Rendezvous(advertised, self.server_address[1], secrets.token_hex(16))
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.values: dict[str, bytes] = {}
        self.links: dict[int, socket.socket] = {}
        self.lock = threading.Lock()
        self.closed = False
        threading.Thread(target=self.serve_forever, args=(0.05,), name="hub", daemon=True).start()

    def tell(self, rank: int, message: Event) -> None:
        with contextlib.suppress(KeyError, OSError):
            self.links[rank].sendall(json.dumps(message).encode() + b"\n")

    def close(self) -> None:
        """End every link. A task ends its worker when its link ends."""
        with self.lock:
            self.closed = True
            for link in self.links.values():
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.server_close()

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that vanishes mid-request is reported through its link."""


class _Handler(BaseHTTPRequestHandler):
    server: Hub
    timeout = 60

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        secret, _, self.key = self.path.removeprefix("/").partition("/")
        if hmac.compare_digest(secret.encode(), self.server.rendezvous.secret.encode()):
            return True
        self._reply(HTTPStatus.FORBIDDEN)
        return False

    def do_GET(self) -> None:
        values = self.server.values
        value = values.pop(self.key, None) if self.key.startswith(RECEIPTS) else values.get(self.key)
        self._reply(HTTPStatus.NOT_FOUND if value is None else HTTPStatus.OK, value or b"")

    def do_PUT(self) -> None:
        self.server.values[self.key] = self._body()
        self._reply(HTTPStatus.OK)

    def do_PATCH(self) -> None:
        amount = int(self._body())
        with self.server.lock:
            total = self.server.values[self.key] = b"%d" % (int(self.server.values.get(self.key, 0)) + amount)
        self._reply(HTTPStatus.OK, total)

    def do_DELETE(self) -> None:
        """Horovod's sign that a rank is done with a scope. The store ends with the attempt anyway."""
        self._reply(HTTPStatus.OK)

    def do_POST(self) -> None:
        """A task's link: JSON lines until either side closes it."""
        rank = int(self.key.removeprefix("link/"))
        with self.server.lock:
            if self.server.closed:
                return
            self.server.links[rank] = self.connection
        self.connection.settimeout(None)
        keep_alive(self.connection)
        secret = self.server.rendezvous.secret.encode()
        try:
            for line in self.rfile:
                # Horovod has the secret in its environment, and may print it.
                self.server.events.put(json.loads(line.replace(secret, b"[secret]")) | {"from": rank})
        finally:
            self.server.events.put({"kind": "unlinked", "from": rank})

    def log_message(self, format: str, *args: object) -> None:
        """Requests are not logged: their paths hold the secret."""

    def _body(self) -> bytes:
        return self.rfile.read(min(int(self.headers.get("Content-Length", 0)), _MAX_VALUE_BYTES))

    def _reply(self, status: HTTPStatus, body: bytes = b"") -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def keep_alive(connection: socket.socket) -> None:
    """Notice within about two minutes that the other host has gone without closing."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
