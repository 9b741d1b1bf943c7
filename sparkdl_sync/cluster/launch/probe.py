"""What a task finds out about its host before its worker starts. Without a GPU it takes under a second."""

from __future__ import annotations

import contextlib
import platform
import socket
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from sparkdl_sync import __version__
from sparkdl_sync.cluster.launch import gpu_probe
from sparkdl_sync.engine.comm import network
from sparkdl_sync.engine.comm.placement import Place
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.runs.events import Event
from sparkdl_sync.storage import Location

REQUIRED = ("torch", "torchvision", "numpy", "pyarrow", "pillow", "simplejpeg", "safetensors", "pydantic")
_CONNECT_SECONDS = 5


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version(), "sparkdl-sync": __version__}
    for name in (*REQUIRED, "horovod"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return found


def unseen(paths: Sequence[Location]) -> list[str]:
    """A sentence for each path that this host cannot see."""
    problems = []
    for path in paths:
        try:
            if not path.exists():
                fix = "It is a local path: use an hdfs:// URI, or a file system that every node mounts."
                problems.append(f"Executors cannot see {path}. {fix if path.is_local else 'Check their settings.'}")
        except (OSError, SparkdlError) as error:
            problems.append(f"Executors cannot read {path}: {error}")
    return problems


@contextlib.contextmanager
def probe(place: Place, paths: Sequence[Location], environment: Mapping[str, str]) -> Iterator[Event]:
    """Give this task's findings, for a worker with `environment`.

    Other hosts can test their way to this one until the block ends.
    """
    seat = place.seat
    # Any port, whatever range is set, because this stands for Gloo's and NCCL's sockets, which take no range.
    with network.listen(place.address, network.ANY_PORT, backlog=seat.size) as listener:
        unreachable = []
        if seat.local_rank == 0:
            place.rendezvous.put(f"probe/{seat.cross_rank}", f"{place.address} {listener.getsockname()[1]}".encode())
            peers = [place.rendezvous.get(f"probe/{host}").decode() for host in range(seat.cross_size)]
            with ThreadPoolExecutor(32) as pool:
                unreachable = list(filter(None, pool.map(_failure_to_reach, peers)))
        yield {
            "kind": "probe",
            "host": seat.host,
            "address": place.address,
            "interface": place.interface,
            "cores": place.cores,
            "gpus": list(place.gpus),
            "cuda": gpu_probe.findings(place.gpus, environment) if place.cuda else None,
            "versions": versions(),
            "unseen": unseen(paths),
            "unreachable": unreachable,
        }


def _failure_to_reach(peer: str) -> str | None:
    address, port = peer.split()
    try:
        socket.create_connection((address, int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        return f"{address} ({error.strerror or error})"
    return None
