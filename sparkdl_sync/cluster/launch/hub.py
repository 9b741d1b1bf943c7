"""The driver's server for one attempt: the rendezvous store, and a link to each task.

Every request's path starts with the attempt's secret. Horovod's own server has no such check.
"""

from __future__ import annotations

import contextlib
import hmac
import queue
import secrets
import socket
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from sparkdl_sync.cluster.launch.channel import decode, encode
from sparkdl_sync.cluster.launch.control import Disconnected
from sparkdl_sync.engine.comm import network
from sparkdl_sync.engine.comm.placement import Rendezvous
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.messages import Message
from sparkdl_sync.schedule.ranks import RankInfo

_MAX_VALUE_BYTES = 16 * 2**20
_CONNECT_SECONDS = 20


class Hub(socketserver.ThreadingTCPServer):
    """Serves from the moment that it is made. Tasks' messages arrive in `inbox`, each with its sender's rank."""

    daemon_threads = True

    def __init__(self, bind: str, advertised: str, ports: range = network.ANY_PORT) -> None:
        self.socket = network.listen(bind, ports, backlog=4096)
        socketserver.BaseServer.__init__(self, self.socket.getsockname(), _Handler)
        self.rendezvous = Rendezvous(advertised, self.server_address[1], secrets.token_hex(16))
        self.inbox: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()
        self.values: dict[str, bytes] = {}
        self.links: dict[int, socket.socket] = {}
        self.lock = threading.Lock()
        self.closed = False
        threading.Thread(target=self.serve_forever, args=(0.05,), name="hub", daemon=True).start()

    def send(self, rank: int, message: Message) -> None:
        """Send a message to a task, if it is still there."""
        with contextlib.suppress(KeyError, OSError):
            self.links[rank].sendall(encode(message))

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
        """Print nothing. A client that vanishes mid-request is reported through its link."""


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
        value = self.server.values.get(self.key)
        self._reply(HTTPStatus.NOT_FOUND if value is None else HTTPStatus.OK, value or b"")

    def do_PUT(self) -> None:
        self.server.values[self.key] = self._body()
        self._reply(HTTPStatus.OK)

    def do_PATCH(self) -> None:
        """Add to a counter, and reply with its new value."""
        amount = int(self._body())
        with self.server.lock:
            earlier = int(self.server.values.get(self.key, 0))
            total = str(earlier + amount).encode()
            self.server.values[self.key] = total
        self._reply(HTTPStatus.OK, total)

    def do_DELETE(self) -> None:
        """Accept Horovod's sign that a rank is done with a scope. The store ends with the attempt anyway."""
        self._reply(HTTPStatus.OK)

    def do_POST(self) -> None:
        """Serve a task's link, which carries messages until either side closes it."""
        rank = int(self.key.removeprefix("link/"))
        with self.server.lock:
            if self.server.closed:
                return
            self.server.links[rank] = self.connection
        self.connection.settimeout(None)
        _keep_alive(self.connection)
        secret = self.server.rendezvous.secret.encode()
        try:
            for line in self.rfile:
                # Horovod has the secret in its environment, and may print it.
                self.server.inbox.put((rank, decode(line.replace(secret, b"[secret]"))))
        finally:
            self.server.inbox.put((rank, Disconnected(rank)))

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, because the paths of requests hold the secret."""

    def _body(self) -> bytes:
        return self.rfile.read(min(int(self.headers.get("Content-Length", 0)), _MAX_VALUE_BYTES))

    def _reply(self, status: HTTPStatus, body: bytes = b"") -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def open_link(rendezvous: Rendezvous, rank_info: RankInfo) -> socket.socket:
    """Connect a task to the driver's hub, for messages in both directions."""
    try:
        connection = socket.create_connection((rendezvous.host, rendezvous.port), timeout=_CONNECT_SECONDS)
    except OSError as error:
        raise UsageError(
            f"The task on {rank_info.host} cannot reach the driver at {rendezvous.host}:{rendezvous.port} ({error}). "
            "Set spark.driver.host to an address that executors can reach, and open the driver's ports to them."
        ) from None
    connection.settimeout(None)
    _keep_alive(connection)
    connection.sendall(f"POST /{rendezvous.secret}/link/{rank_info.rank} HTTP/1.0\r\n\r\n".encode())
    return connection


def _keep_alive(connection: socket.socket) -> None:
    """Notice within about two minutes that the other host has gone without closing."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
