"""Calls at the ports of a JVM that a test has started, as a client that does not have the job's secret."""

import contextlib
import http.client
import socket
import struct
import subprocess

import psutil

_RPC_REQUEST = 3
_RPC_RESPONSE = 4
_RPC_FAILURE = 5
# A block manager ignores what it cannot read. This has the type 0, no application, no executor and no blocks.
_OPEN_NO_BLOCKS = struct.pack(">biii", 0, 0, 0, 0)


def jvms_under(*processes):
    jvms = []
    for child in (child for process in processes for child in process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            jvms += [child] if child.name() == "java" else []
    return jvms


def assert_private(jvm):
    """No port serves the client, and at least one, such as the driver's or the block manager's, asks it to log in."""
    answers = answers_of(jvm)
    assert "turned away" in answers, answers
    assert answers <= {"turned away", "hung up", "HTTP 403"}, answers


def answers_of(jvm):
    ports = {each.laddr.port for each in jvm.net_connections("tcp") if each.status == psutil.CONN_LISTEN}
    return set(map(_answer, ports - _ports_for_python()))


def _ports_for_python():
    """Give the loopback ports at which a JVM awaits its own Python. Only they have a backlog of 1.

    They demand a secret of their own, and an executor exits when a caller at a barrier task's port does not have it.
    """
    listing = subprocess.check_output(["ss", "-Hltn"], env={"PATH": "/usr/bin:/usr/sbin:/bin:/sbin"}, text=True)
    rows = map(str.split, listing.splitlines())
    return {int(address.rpartition(":")[2]) for _, _, backlog, address, *_ in rows if backlog == "1"}


def _answer(port):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as client, client.makefile("rb") as replies:
        client.sendall(_frame(_greeting(port)) + _frame(_OPEN_NO_BLOCKS))
        try:
            start = replies.read(9)
        except ConnectionResetError:
            return "hung up"
        if start.startswith(b"HTTP"):
            return f"HTTP {_status_of_page(port)}"
        if len(start) < 9 or start[8] not in (_RPC_RESPONSE, _RPC_FAILURE):
            return "hung up"  # py4j's gateway does so.
        reply = replies.read(int.from_bytes(start[:8]) - len(start))
    asks_to_log_in = b"Unknown challenge message" in reply or b"Expected SaslMessage" in reply
    return "turned away" if start[8] == _RPC_FAILURE and asks_to_log_in else "served"


def _greeting(port):
    """Give a message for the endpoint that every RPC server of Spark has. py4j too answers once it has read a line."""
    no_sender = b"\x00"
    receiver = b"\x01" + _text("127.0.0.1") + struct.pack(">i", port) + _text("endpoint-verifier")
    java_string = b"\xac\xed\x00\x05t" + _text("hello\n")
    return no_sender + receiver + java_string


def _frame(body):
    message = struct.pack(">bqi", _RPC_REQUEST, 1, len(body)) + body
    return struct.pack(">q", 8 + len(message)) + message


def _text(text):
    return struct.pack(">h", len(text)) + text.encode()


def _status_of_page(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", "/")
        return connection.getresponse().status
    finally:
        connection.close()
