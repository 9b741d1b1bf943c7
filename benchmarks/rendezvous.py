"""The driver's CPU time for the rendezvous of 256 ranks, whose requests are replayed against the real hub.

This process is the driver. Each rank is a thread of another process, with a real link and a real proxy. What a rank
asks is first checked against a small gang that really joins Horovod. The replay is made with TLS, and then without.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import random
import re
import socket
import struct
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

from deploy.local_launcher import LocalLauncher
from sparkdl_sync.cluster.launch import control, probe
from sparkdl_sync.cluster.launch.channel import Channel
from sparkdl_sync.cluster.launch.http_server import HttpRequest
from sparkdl_sync.cluster.launch.hub import Hub
from sparkdl_sync.cluster.launch.link import HubAddress, open_link
from sparkdl_sync.cluster.launch.store_proxy import StoreProxy
from sparkdl_sync.engine.comm.certificates import Certificate
from sparkdl_sync.engine.comm.placement import Placement, Rendezvous
from sparkdl_sync.runs.messages import Send
from sparkdl_sync.schedule.ranks import RankInfo, assign_ranks

_PROCESSES = 8
_POLL_SECONDS = 0.01  # Horovod's, after "not found"


class Request(NamedTuple):
    """One request of the store."""

    method: str
    key: str
    body: bytes = b""


class NoCertificate(Certificate):
    """Leaves the hub and the proxies in clear, for comparison."""

    def context(self, *, server: bool) -> Any:
        return None


def worker_requests(rank_info: RankInfo) -> Iterator[Request]:
    """Give what a worker on CPUs asks as it joins, but for the last worker's verdict on shared memory."""
    rank = rank_info.rank
    if rank == 0:
        yield Request("PUT", "backend", b"horovod")
    yield Request("GET", "backend")
    yield Request("PUT", f"neighbours/{rank}", bytes(46))
    for neighbour in range(rank - rank_info.local_rank, rank):
        yield Request("GET", f"neighbours/{neighbour}")
    yield Request("PATCH", "neighbours/tried", b"1")
    yield Request("GET", "neighbours/all%20met")
    # Horovod connects its three meshes once for itself, and again for the process set of all ranks.
    for process_set in ("", "_process_set_hash_0"):
        yield from _mesh(f"global{process_set}", rank, rank_info.size)
        yield from _mesh(f"local_{rank_info.host}{process_set}", rank_info.local_rank, rank_info.local_size)
        yield from _mesh(f"cross_{rank_info.local_rank}{process_set}", rank_info.cross_rank, rank_info.cross_size)
    if rank in rank_info.leaders:
        yield from _mesh("global_process_set_hash_1", rank_info.cross_rank, rank_info.cross_size)
        yield from _mesh(f"local_{rank_info.host}_process_set_hash_1", 0, 1)
        yield from _mesh("cross_0_process_set_hash_1", rank_info.cross_rank, rank_info.cross_size)


def _mesh(name: str, rank: int, size: int) -> Iterator[Request]:
    """Give the requests by which Gloo connects one rank to all the others."""
    scope = f"horovod:0/{name}"
    peers = [peer for peer in range(size) if peer != rank]
    yield Request("PUT", f"{scope}/rank_{rank}", socket.gethostname().encode())
    for peer in range(rank):
        yield Request("GET", f"{scope}/rank_{peer}")
    yield Request("PUT", f"{scope}/{rank}", b"".join(_address(rank, peer) for peer in peers))
    for peer in peers:
        yield from [Request("GET", f"{scope}/{peer}")] * 2  # One waits for the value, and one fetches it.
    yield Request("DELETE", f"{scope}/{rank}")


def _address(rank: int, peer: int) -> bytes:
    """Give Gloo's address of one end of a pair: the listener's sockaddr_storage, and a sequence number."""
    return struct.pack("<HH4B120xq", socket.AF_INET, 40_000 + rank, 10, 7, 0, rank % 256, peer)


def send(store: Rendezvous, request: Request) -> bytes:
    """Make a request as Horovod does, on a connection of its own and until it is found. Give the reply's body."""
    head = f"{request.method} /{store.secret}/{request.key} HTTP/1.1\r\nContent-Length: {len(request.body)}\r\n\r\n"
    while True:
        with socket.socket() as connection:
            connection.connect((store.host, store.port))
            connection.sendall(head.encode() + request.body)
            with connection.makefile("rb") as stream:
                reply_head, _, body = stream.read().partition(b"\r\n\r\n")
        status = int(reply_head.split()[1])
        if status == 200:
            return body
        if status != 404:
            raise ConnectionError(f"{request.method} {request.key} got the status {status}.")
        time.sleep(_POLL_SECONDS)


def replay_worker(store: Rendezvous, rank_info: RankInfo) -> Counter[str]:
    """Make one worker's requests, and count them and the bytes of their replies."""
    totals: Counter[str] = Counter()
    for request in worker_requests(rank_info):
        reply = send(store, request)
        totals.update(requests=1, bytes=len(reply))
        if request.method == "PATCH" and int(reply) == rank_info.size:
            send(store, Request("PUT", "neighbours/all%20met", b"yes"))
    return totals


def _replay_task(hub: HubAddress, rank_info: RankInfo, spread: float) -> Counter[str]:
    """Be one task and its worker. Workers start at random within `spread` seconds, as their imports end."""
    with contextlib.closing(_link(hub, rank_info)) as link, contextlib.closing(StoreProxy(hub)) as proxy:
        store = proxy.rendezvous
        if rank_info.local_rank == 0:
            store.put(f"probe/{rank_info.cross_rank}", b"10.7.0.2 40000")
            for host in range(rank_info.cross_size):
                store.get(f"probe/{host}")
        link.send(control.Findings(rank_info.rank, rank_info.host, "10.7.0.2", "eth0", 1, [], probe.versions(), [], []))
        next(iter(link))
        time.sleep(random.Random(rank_info.rank).uniform(0, spread))
        return replay_worker(store, rank_info)


def _link(hub: HubAddress, rank_info: RankInfo) -> Channel:
    if isinstance(hub.certificate, NoCertificate):
        connection = socket.create_connection((hub.host, hub.port))
        connection.sendall(f"POST /{hub.secret}/link/{rank_info.rank} HTTP/1.0\r\n\r\n".encode())
        connection.recv(1000)
        return Channel(connection)
    link = open_link(hub, rank_info)
    assert link is not None
    return Channel(link)


def _replay_tasks(hub: HubAddress, ranks: Sequence[RankInfo], spread: float) -> Counter[str]:
    with ThreadPoolExecutor(len(ranks)) as pool:
        return sum(pool.map(lambda rank_info: _replay_task(hub, rank_info, spread), ranks), Counter())


def ranks_of(hosts: int, workers_a_host: int) -> list[RankInfo]:
    """Give the ranks of a gang whose hosts are alike."""
    return assign_ranks([f"host{host}" for host in range(hosts) for _ in range(workers_a_host)])


def measure(ranks: Sequence[RankInfo], spread: float) -> dict[str, Any]:
    """Serve a gang's rendezvous, and give what that cost this process."""
    shares = [ranks[first::_PROCESSES] for first in range(min(_PROCESSES, len(ranks)))]
    started = time.monotonic()
    cpu_before = time.process_time()
    with (
        ProcessPoolExecutor(len(shares), multiprocessing.get_context("spawn")) as pool,
        contextlib.closing(Hub("127.0.0.1", "127.0.0.1", workers=len(ranks))) as hub,
    ):
        replays = [pool.submit(_replay_tasks, hub.address, share, spread) for share in shares]
        for _ in ranks:
            hub.inbox.get(timeout=600)
        for rank_info in ranks:
            hub.send(rank_info.rank, control.Proceed())
        totals = sum((replay.result() for replay in replays), Counter[str]())
    return {
        "ranks": len(ranks),
        "driver_cpu_seconds": round(time.process_time() - cpu_before, 2),
        "workers_requests": totals["requests"],
        "workers_gigabytes": round(totals["bytes"] / 1e9, 2),
        "replay_seconds": round(time.monotonic() - started, 1),
    }


def recorded_and_scripted(
    hosts: int, workers_a_host: int, launcher_class: type[LocalLauncher] = LocalLauncher
) -> tuple[Counter[tuple[str, str, int]], Counter[tuple[str, str, int]]]:
    """Count the requests, by method, key and size: those of a real gang, and those that would be replayed for it."""
    from deploy.sparkless import Call
    from sparkdl_sync.cluster.launch.gang import run_gang

    ranks = ranks_of(hosts, workers_a_host)
    launcher = launcher_class(len(ranks), "cpu")
    launcher._resources = [replace(launcher._resources[0], rank_info=rank_info) for rank_info in ranks]
    recorded: Counter[tuple[str, str, int]] = Counter()
    answered: list[Request] = []
    answer = StoreProxy._answer

    async def recording(proxy: StoreProxy, request: HttpRequest) -> bytes | None:
        reply = await answer(proxy, request)
        if reply is not None and not request.key.startswith("probe/"):
            answered.append(Request(request.method, request.key, request.body))
        return reply

    with mock.patch.object(StoreProxy, "_answer", recording):
        run_gang(launcher, Call(_join), lambda message: None)
    hashes: dict[str, int] = {}
    for method, key, body in answered:
        numbered = re.sub(r"(?<=hash_)\w+", lambda match: str(hashes.setdefault(match[0], len(hashes))), key)
        recorded[method, numbered, len(body)] += 1
    script = [request for rank_info in ranks for request in worker_requests(rank_info)]
    script.append(Request("PUT", "neighbours/all%20met", b"yes"))
    return recorded, Counter((method, key, len(body)) for method, key, body in script)


def _join(_: None, placement: Placement, send_message: Send) -> None:
    from sparkdl_sync.worker.entries import joined

    with joined(placement, "auto", send_message, shared_memory=True):
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=32)
    parser.add_argument("--workers-a-host", type=int, default=8)
    parser.add_argument("--spread", type=float, default=10, help="the seconds within which the workers start")
    options = parser.parse_args()
    recorded, scripted = recorded_and_scripted(hosts=3, workers_a_host=2)
    if recorded != scripted:
        sys.exit(f"A real gang also asks {recorded - scripted}, and does not ask {scripted - recorded}.")
    ranks = ranks_of(options.hosts, options.workers_a_host)
    with_tls = measure(ranks, options.spread)
    print(f"With TLS: {with_tls}", file=sys.stderr, flush=True)
    with mock.patch("sparkdl_sync.cluster.launch.hub.Certificate", NoCertificate):
        in_clear = measure(ranks, options.spread)
    ratio = round(in_clear["driver_cpu_seconds"] / with_tls["driver_cpu_seconds"], 2)
    print(json.dumps(with_tls | {"in_clear": in_clear, "ratio": ratio}))


if __name__ == "__main__":
    main()
