"""The driver's server, and the proxy through which a worker uses it."""

import contextlib
import dataclasses
import functools
import itertools
import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import rendezvous
from sparkdl_sync.cluster.launch import http_server
from sparkdl_sync.cluster.launch.channel import Channel, encode
from sparkdl_sync.cluster.launch.control import Disconnected, Output, StackRequest
from sparkdl_sync.cluster.launch.hub import Hub
from sparkdl_sync.cluster.launch.link import open_link
from sparkdl_sync.cluster.launch.store import Store
from sparkdl_sync.cluster.launch.store_proxy import StoreProxy
from sparkdl_sync.engine.comm.certificates import Certificate
from sparkdl_sync.engine.comm.placement import RendezvousError
from sparkdl_sync.errors import LaunchError
from sparkdl_sync.schedule.ranks import assign_ranks
from tests.forking import ForkedLauncher
from tests.support import wait_until

RANKS = assign_ranks(["a"] * 3)


@pytest.fixture
def hub():
    with contextlib.closing(Hub("127.0.0.1", "127.0.0.1", workers=2)) as hub:
        yield hub


@pytest.fixture
def requests(monkeypatch):
    """The method and the key of each request that has reached a store."""
    seen = []
    answer = Store.answer

    def noting(store, request):
        if request.key:  # A proxy opens each connection with a request for no key.
            seen.append((request.method, request.key))
        return answer(store, request)

    monkeypatch.setattr(Store, "answer", noting)
    return seen


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def store(hub, closing):
    return closing(StoreProxy(hub.address)).rendezvous


@functools.cache
def client_context(certificate):
    return certificate.context(server=False)


def connect(hub, first_bytes, *, tls=True):
    connection = socket.create_connection((hub.address.host, hub.address.port), timeout=30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if tls:
        connection = client_context(hub.address.certificate).wrap_socket(connection)
    connection.sendall(first_bytes)
    return connection


def reply_to(connection):
    """Read until the hub ends the connection."""
    with contextlib.suppress(ConnectionResetError), connection.makefile("rb") as stream:
        return stream.read()
    return b""


def test_a_proxy_answers_only_to_its_secret(store):
    other = dataclasses.replace(store, secret="guess")
    store.put("key", b"value")
    with pytest.raises(RendezvousError):
        other.put("key", b"forged")
    with pytest.raises(RendezvousError, match="Forbidden"):
        other.peek("key")
    assert store.peek("key") == b"value"


def test_a_task_links_only_to_the_hub_that_has_its_certificate(hub):
    with pytest.raises(LaunchError, match="CERTIFICATE_VERIFY_FAILED"):
        open_link(dataclasses.replace(hub.address, certificate=Certificate.new()), RANKS[0])
    assert hub.inbox.empty()


def test_a_proxy_shakes_hands_once_for_many_requests(hub, store):
    for number in range(20):
        store.put(f"key{number}", b"value")
    assert hub._server._tls.session_stats()["accept_good"] == 1


def test_a_proxy_fails_at_once_when_the_attempt_has_ended(hub, store):
    store.put("key", b"value")
    hub.close()
    for _ in range(2):
        with pytest.raises(RendezvousError):
            store.get("key")


def test_a_link_carries_long_messages_both_ways_at_once(hub, closing):
    link = closing(Channel(open_link(hub.address, RANKS[0])))
    sent = [Output(0, str(number) * 2**number) for number in range(22)]
    with ThreadPoolExecutor() as pool:
        received = pool.submit(lambda: list(itertools.islice(link, len(sent))))
        for message in sent:
            hub.send(0, message)
            link.send(message)
        link_was_read = received.result() == sent
    link.close()
    assert link_was_read
    assert [hub.inbox.get(timeout=30)[1] for _ in range(len(sent) + 1)] == [*sent, Disconnected(0)]


def test_requests_for_an_absent_key_are_held_without_a_thread_each(hub, requests, closing):
    threads = set(threading.enumerate())
    request = f"GET /{hub.address.secret}/late HTTP/1.1\r\n\r\n".encode()
    waiting = [closing(connect(hub, request)) for _ in range(256)]
    wait_until(lambda: len(requests) == 256)
    assert set(threading.enumerate()) <= threads
    hub.put("late", b"here")
    assert {reply_to(connection)[-8:] for connection in waiting} == {b"\r\n\r\nhere"}


def test_waiting_for_a_key_is_one_request_and_ends_at_its_limit(store, requests):
    assert store.peek("absent") is None
    with pytest.raises(RendezvousError, match=r"No worker published 'absent' within 0\.2 s"):
        store.get("absent", 0.2)
    assert len(requests) <= 3  # The limit is sent in whole milliseconds, which may leave a remainder.


def test_idle_connections_are_capped_and_do_not_keep_a_worker_out(hub, store, closing, monkeypatch):
    monkeypatch.setattr(http_server, "MAX_UNPROVEN", 8)
    monkeypatch.setattr(http_server, "HEAD_SECONDS", 600)
    link = closing(open_link(hub.address, RANKS[0]))
    idle = [closing(connect(hub, b"\x16", tls=False)) for _ in range(40)]
    store.put("key", b"value")
    assert store.get("key") == b"value"
    assert [reply_to(connection) for connection in idle[:33]] == [b""] * 33  # The proxy's handshake took one place.
    assert select.select(idle[33:], [], [], 0)[0] == []
    link.sendall(encode(Output(0, "still here")))
    assert hub.inbox.get(timeout=30) == (0, Output(0, "still here"))


@pytest.mark.parametrize(("seconds", "sent"), [(1, b"GET /"), (600, b"GET /" + b"x" * 5000)])
def test_a_request_that_is_too_slow_or_too_long_to_show_the_secret_is_dropped(hub, closing, monkeypatch, seconds, sent):
    monkeypatch.setattr(http_server, "HEAD_SECONDS", seconds)
    assert reply_to(closing(connect(hub, sent))) == b""


@pytest.mark.parametrize(
    "text",
    [
        "\xff\x00\r\n\r\n",
        "PUT /guess/key HTTP/1.1\r\n\r\n",
        "PUT /{}/key HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n",
        "PATCH /{}/key HTTP/1.1\r\nContent-Length: 1\r\n\r\nx",
        "GET /{}/key?wait=soon HTTP/1.1\r\n\r\n",
        "POST /{}/link/first HTTP/1.1\r\n\r\n",
        "POST /{}/link/2 HTTP/1.1\r\n\r\n",
    ],
)
def test_a_malformed_request_is_refused_and_changes_nothing(hub, store, closing, caplog, text):
    assert b"200" not in reply_to(closing(connect(hub, text.format(hub.address.secret).encode())))
    assert store.peek("key") is None
    assert hub.inbox.empty()
    assert not caplog.records


@pytest.mark.parametrize(
    "line",
    [
        "not JSON",
        "[" * 100_000,
        json.dumps(7),
        json.dumps(["NoSuchMessage", {}]),
        json.dumps(["Output", {"rank": 0}]),
        json.dumps(["Output", {"rank": 0, "text": None}]),
        json.dumps(["Output", {"rank": 1, "text": "in another's name"}]),
        json.dumps(["Validated", {"step": 1, "metrics": {"val_top1": "high"}}]),
        json.dumps(["Cleared", {"findings": []}]),
        json.dumps(["Ended", {"state": "succeeded", "error": None}]),
    ],
    ids=lambda line: line[:30],
)
def test_a_line_that_no_task_would_send_ends_its_link_and_never_reaches_the_driver(hub, closing, caplog, line):
    link = closing(open_link(hub.address, RANKS[0]))
    link.sendall(f"{line}\n".encode())
    assert hub.inbox.get(timeout=30) == (0, Disconnected(0))
    assert link.read(1) == b""
    assert not caplog.records


def test_a_second_link_for_a_rank_is_refused_and_the_first_carries_on(hub, closing):
    first = closing(Channel(open_link(hub.address, RANKS[0])))
    first.send(Output(0, "before"))
    assert hub.inbox.get(timeout=30) == (0, Output(0, "before"))
    request = f"POST /{hub.address.secret}/link/0 HTTP/1.0\r\n\r\n".encode()
    assert reply_to(closing(connect(hub, request + encode(Output(0, "forged"))))).startswith(b"HTTP/1.0 400")
    hub.send(0, StackRequest())
    assert next(iter(first)) == StackRequest()
    first.send(Output(0, "after"))
    assert hub.inbox.get(timeout=30) == (0, Output(0, "after"))


@pytest.mark.parametrize("scope", ["horovod/global", "torch/0//cpu//0"])
def test_a_proxy_fetches_a_whole_mesh_in_one_request(hub, requests, closing, scope):
    writer, reader = (closing(StoreProxy(hub.address)).rendezvous for _ in range(2))
    values = {f"{scope}/{rank}": bytes([rank]) * 136 * rank for rank in range(20)}
    for key, value in values.items():
        writer.put(key, value)
    assert {key: reader.get(key) for key in values} == values
    assert [method for method, _ in requests].count("GET") == 1
    assert reader.peek(f"{scope}/20") is None
    with ThreadPoolExecutor() as pool:
        late = pool.submit(reader.get, f"{scope}/20")
        writer.put(f"{scope}/20", b"late")
        assert late.result() == b"late"


def test_a_proxy_keeps_no_copy_of_what_may_change(hub, closing):
    first, second = (closing(StoreProxy(hub.address)).rendezvous for _ in range(2))
    for value in (b"old", b"new"):
        first.put("torch/mine/0", value)
        assert second.get("torch/mine/0") == value
    assert [first.add("count", 2), second.add("count", 3), first.get("count")] == [2, 5, b"5"]


def test_a_mesh_that_is_connected_again_gets_no_address_of_the_earlier_one(hub, closing):
    stores = [closing(StoreProxy(hub.address)).rendezvous for _ in range(2)]
    for address in (b"old", b"new"):
        assert stores[1].peek("horovod/global/0") is None
        stores[0].put("horovod/global/0", address)
        assert stores[1].get("horovod/global/0") == address
        for rank, store in enumerate(stores):
            rendezvous.send(store, rendezvous.Request("DELETE", f"horovod/global/{rank}"))


def test_the_benchmark_replays_what_a_real_gang_asks():
    recorded, scripted = rendezvous.recorded_and_scripted(hosts=2, workers_a_host=2, launcher_class=ForkedLauncher)
    assert recorded == scripted
