"""Network namespaces that stand for hosts, in tests and benchmarks. They need root and iproute2."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence

from deploy.local_launcher import LocalLauncher
from sparkdl_sync.cluster.launch.supervisor import GangSpec, TaskResources
from sparkdl_sync.schedule.ranks import assign_ranks

_PATH = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}

_ALL_PROTOCOLS = 3  # ETH_P_ALL
_FORCE_RECEIVE_BUFFER = 33  # SO_RCVBUFFORCE
_CAPTURE_BYTES = 2**28


class Network:
    """Host 1 is the driver's. All share `data0`; `decoy0` comes first on each, and leads nowhere."""

    def __init__(self, hosts: int = 3) -> None:
        stem = f"sparkdl-{secrets.token_hex(4)}"
        self.names = {number: f"{stem}-{number}" for number in range(1, hosts + 1)}

    def __enter__(self) -> Network:
        try:
            for host in self.names:
                self._add(host)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for name in self.names.values():
            subprocess.run(["ip", "netns", "delete", name], env=_PATH, check=False)

    def limit(self, mbit: float) -> None:
        """What each of the workers' hosts may send in a second."""
        for host in list(self.names)[1:]:
            burst = max(32_000, int(mbit * 500))
            self._run("tc", host, f"qdisc replace dev data0 root tbf rate {mbit}mbit burst {burst} latency 100ms")

    @contextlib.contextmanager
    def unplugged(self, host: int) -> Iterator[None]:
        """Within the block, cut a host off from all the others."""
        self._run("ip", 1, f"link set port{host} down")
        try:
            yield
        finally:
            self._run("ip", 1, f"link set port{host} up")

    @contextlib.contextmanager
    def partitioned(self, *hosts: int) -> Iterator[None]:
        """Within the block, drop all packets between these hosts. Each still reaches the driver's."""
        for host in hosts:
            self._run("bridge", 1, f"link set dev port{host} isolated on")
        try:
            yield
        finally:
            for host in hosts:
                self._run("bridge", 1, f"link set dev port{host} isolated off")

    @contextlib.contextmanager
    def captured(self, host: int) -> Iterator[bytearray]:
        """Capture a host's link during the block. What it gives has all the packets once the block has ended."""
        packets = bytearray()
        with self.on(1), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap:
            tap.setsockopt(socket.SOL_SOCKET, _FORCE_RECEIVE_BUFFER, _CAPTURE_BYTES)
            tap.bind((f"port{host}", _ALL_PROTOCOLS))
            yield packets
            with contextlib.suppress(BlockingIOError):
                while True:
                    packets += tap.recv(2**17, socket.MSG_DONTWAIT)

    def listening(self, host: int) -> list[tuple[str, int]]:
        """List where the other hosts can connect to a host."""
        address = f"10.7.0.{host}"
        listing = subprocess.check_output(["ss", "-N", self.names[host], "-Hltn", "src", address], env=_PATH, text=True)
        return [(address, int(line.split()[3].rpartition(":")[2])) for line in listing.splitlines()]

    def bytes_sent(self, host: int) -> int:
        return int(json.loads(self._run("ip", host, "-s -j link show data0"))[0]["stats64"]["tx"]["bytes"])

    @contextlib.contextmanager
    def on(self, host: int) -> Iterator[None]:
        """Move the calling thread there, with the threads and processes that it starts."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.names[host]}") as there:
            _enter(there.fileno())
            try:
                yield
            finally:
                _enter(home.fileno())

    def _add(self, host: int) -> None:
        subprocess.run(["ip", "netns", "add", self.names[host]], env=_PATH, check=True)
        self._run("ip", host, "link add decoy0 type veth peer name void0")
        self._run("ip", host, f"address add 10.1.{host}.1/24 dev decoy0")
        if host == 1:
            self._run("ip", 1, "link add data0 type bridge")
        else:
            self._run("ip", host, f"link add data0 type veth peer name port{host} netns {self.names[1]}")
            self._run("ip", 1, f"link set port{host} master data0 up")
        self._run("ip", host, f"address add 10.7.0.{host}/24 dev data0")
        for interface in ("lo", "decoy0", "void0", "data0"):
            self._run("ip", host, f"link set {interface} up")

    def _run(self, program: str, host: int, line: str) -> bytes:
        return subprocess.check_output([program, "-n", self.names[host], *line.split()], env=_PATH)


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "Cannot enter a network namespace")


class SpreadLauncher(LocalLauncher):
    """Plain processes of one core, on the given hosts. Use it on host 1. `names` are what the hosts are called."""

    bind_address = driver_address = "10.7.0.1"

    def __init__(self, network: Network, hosts: Sequence[int], names: Sequence[str] = ()) -> None:
        self.workers = len(hosts)
        self._network = network
        self._hosts = hosts
        placed = assign_ranks(names or [f"10.7.0.{host}" for host in hosts])
        self._resources = [TaskResources(rank_info, 1, (), False, tuple(sys.path)) for rank_info in placed]

    def _task(self, spec: GangSpec, resources: TaskResources) -> str | None:
        with self._network.on(self._hosts[self._resources.index(resources)]):
            return super()._task(spec, resources)
