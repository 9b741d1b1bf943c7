"""What a task finds out about its host before its worker starts. Without a GPU it takes under a second."""

from __future__ import annotations

import contextlib
import json
import platform
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import metadata

from sparkdl_sync import __version__
from sparkdl_sync.cluster.launch import gpu_support, hardware, peer_access
from sparkdl_sync.cluster.launch.control import Findings
from sparkdl_sync.cluster.launch.gpu_support import Report
from sparkdl_sync.engine.comm import network
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.storage import Location, credentials

REQUIRED = ("torch", "torchvision", "numpy", "pyarrow", "pillow", "simplejpeg", "safetensors", "pydantic")
_CONNECT_SECONDS = 5
# Importing torch from a cold network disk can take minutes. The other tasks wait for twice as long.
_REPORT_SECONDS = 300
# By CUDA_VISIBLE_DEVICES. Spark reuses a task's Python process, so a relaunch need not import torch again.
_good_reports: dict[str, Report] = {}


def versions() -> dict[str, str | None]:
    """Give the versions of Python and of the packages that workers use, with None for one that is missing."""
    found: dict[str, str | None] = {"python": platform.python_version(), "sparkdl-sync": __version__}
    for name in (*REQUIRED, "horovod"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return found


def unseen(paths: Sequence[Location]) -> list[str]:
    """Give a sentence for each path that this host cannot see."""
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
def probe(placement: Placement, paths: Sequence[Location], environment: Mapping[str, str]) -> Iterator[Findings]:
    """Give this task's findings, for a worker with `environment`.

    Other hosts can test their way to this one until the block ends.
    """
    rank_info = placement.rank_info
    # Any port, whatever range is set, because this stands for Gloo's and NCCL's sockets, which take no range.
    with network.listen(placement.address, network.ANY_PORT, backlog=rank_info.size) as listener:
        port = listener.getsockname()[1]
        unreachable_peers = _unreachable_peers(placement, port) if rank_info.local_rank == 0 else []
        findings = Findings(
            rank=rank_info.rank,
            host=rank_info.host,
            address=placement.address,
            interface=placement.interface,
            cores=placement.cores,
            gpus=list(placement.gpus),
            versions=versions(),
            path_problems=unseen(paths),
            unreachable_peers=unreachable_peers,
            expiry=credentials.expiry(),
        )
        if placement.cuda:
            findings = replace(
                findings,
                cuda_report=dict(cuda_report(environment)),
                mig_gpus=hardware.in_mig_mode(placement.gpus),
                visible_gpus=hardware.gpu_uuids(),
                sets_p2p=peer_access.DISABLE_P2P in environment,
            )
        yield findings


def _unreachable_peers(placement: Placement, port: int) -> list[str]:
    """Publish this host's port, connect to that of every host, and list those that fail."""
    rank_info = placement.rank_info
    placement.rendezvous.put(f"probe/{rank_info.cross_rank}", f"{placement.address} {port}".encode())
    peers = [placement.rendezvous.get(f"probe/{host}").decode() for host in range(rank_info.cross_size)]
    with ThreadPoolExecutor(32) as pool:
        return [failure for failure in pool.map(_failure_to_reach, peers) if failure]


def _failure_to_reach(peer: str) -> str | None:
    address, port = peer.split()
    try:
        socket.create_connection((address, int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        return f"{address} ({error.strerror or error})"
    return None


def cuda_report(environment: Mapping[str, str]) -> Report:
    """Give torch's report on the GPU of a worker with this environment.

    A bad report is not remembered, because the fault may be mended.
    """
    devices = environment["CUDA_VISIBLE_DEVICES"]
    if devices in _good_reports:
        return _good_reports[devices]
    report = _ask_torch(environment)
    if gpu_support.obstacle(report) is None:
        _good_reports[devices] = report
    return report


def _ask_torch(environment: Mapping[str, str]) -> Report:
    """Run the reporting program. If it gives no report, the result holds only an error."""
    try:
        process = subprocess.run(
            [sys.executable, "-m", "sparkdl_sync.engine.comm.cuda_report"],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_REPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"there was no answer within {_REPORT_SECONDS} s."}
    # Libraries may print lines of their own.
    for line in process.stdout.splitlines():
        if line.startswith('{"torch_cuda":'):
            return dict(json.loads(line))
    last_words = process.stderr.strip().rpartition("\n")[2]
    return {"error": last_words or f"Python exited with code {process.returncode}."}
