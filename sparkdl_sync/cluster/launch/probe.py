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
from sparkdl_sync.engine.comm.placement import Placement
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
def probe(placement: Placement, paths: Sequence[Location], environment: Mapping[str, str]) -> Iterator[Event]:
    """Give this task's findings, for a worker with `environment`.

    Other hosts can test their way to this one until the block ends.
    """
    rank_info = placement.rank_info
    # Any port, whatever range is set, because this stands for Gloo's and NCCL's sockets, which take no range.
    with network.listen(placement.address, network.ANY_PORT, backlog=rank_info.size) as listener:
        unreachable = []
        if rank_info.local_rank == 0:
            placement.rendezvous.put(
                f"probe/{rank_info.cross_rank}", f"{placement.address} {listener.getsockname()[1]}".encode()
            )
            peers = [placement.rendezvous.get(f"probe/{host}").decode() for host in range(rank_info.cross_size)]
            with ThreadPoolExecutor(32) as pool:
                unreachable = list(filter(None, pool.map(_failure_to_reach, peers)))
        yield {
            "kind": "probe",
            "host": rank_info.host,
            "address": placement.address,
            "interface": placement.interface,
            "cores": placement.cores,
            "gpus": list(placement.gpus),
            "cuda": gpu_probe.findings(placement.gpus, environment) if placement.cuda else None,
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
