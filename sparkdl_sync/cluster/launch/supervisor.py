"""What each task does: starts a worker process, relays its events and output, and ends it.

The worker is a fresh process because Spark reuses its Python workers, and Horovod cannot be
initialised twice in one.
"""

from __future__ import annotations

import base64
import contextlib
import http.client
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from sparkdl_sync.cluster.launch import nccl_errors, vitals
from sparkdl_sync.cluster.launch.channel import Channel
from sparkdl_sync.cluster.launch.hub import keep_alive
from sparkdl_sync.cluster.launch.probe import probe
from sparkdl_sync.engine.comm import network
from sparkdl_sync.engine.comm.placement import Placement, Rendezvous
from sparkdl_sync.errors import UsageError
from sparkdl_sync.schedule.ranks import RankInfo
from sparkdl_sync.storage import Location

# The driver sets this key once the preflight has passed. Its value is JSON: defaults for the workers' environment.
CLEARED = "cleared"
_TAIL_LINES = 30
_LINE_BYTES = 8192
USER_ENTRY = "sparkdl_sync.worker.entries:call"
# glibc returns large tensors to the kernel, which then clears and maps every page anew in each step. This keeps
# them. Without the caches of small blocks, freed ones merge again; with them, the heap grows to twice its size.
KEEP_MEMORY = {
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{setting}" for setting in ("mmap_max=0", f"trim_threshold={2**40}", "tcache_count=0", "mxfast=0")
    )
}


@dataclass(frozen=True)
class GangSpec:
    """The same for every task. `entry` names a function of (job, place, emit); `job` is pickled."""

    rendezvous: Rendezvous
    entry: str
    job: bytes
    paths: tuple[Location, ...]  # that every task must be able to see
    interface: str | None
    ports: range


@dataclass(frozen=True)
class TaskResources:
    """What the launcher gave one task."""

    rank_info: RankInfo
    cores: int
    gpus: tuple[str, ...]
    cuda: bool
    import_paths: tuple[str, ...] = ()


def supervise(spec: GangSpec, resources: TaskResources) -> None:
    rank_info = resources.rank_info
    rendezvous = spec.rendezvous
    connection = _link(rendezvous, rank_info)
    interface, address = network.choose_interface(connection.getsockname()[0], spec.interface)
    placement = Placement(
        rank_info, rendezvous, address, interface, spec.ports, resources.cores, resources.gpus, resources.cuda
    )
    ours, theirs = socket.socketpair()
    tuned = not placement.cuda and spec.entry != USER_ENTRY
    environment = (KEEP_MEMORY if tuned else {}) | _environment(placement, resources.import_paths)
    with (
        contextlib.closing(Channel(connection)) as driver,
        contextlib.closing(Channel(ours)) as worker,
        tempfile.TemporaryFile() as stacks,
    ):
        descriptors = [theirs.fileno(), stacks.fileno()]
        with theirs:
            gang_defaults = _await_clearance(placement, spec, environment, driver)
            if gang_defaults is None:
                return
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    "from sparkdl_sync.cluster.launch.child import main; main()",
                    *map(str, descriptors),
                ],
                env=gang_defaults | environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                start_new_session=True,
            )
        with process:
            worker.send({"work": base64.b64encode(pickle.dumps((spec.entry, placement, spec.job))).decode()})
            _watch(process, vitals.Vitals(process.pid, stacks), worker, driver)


def _await_clearance(
    placement: Placement, spec: GangSpec, environment: dict[str, str], driver: Channel
) -> dict[str, str] | None:
    """Report on this host, and wait until the driver has judged the whole gang.

    Give the driver's defaults for the worker's environment, or None if no worker is to start.
    """
    try:
        with probe(placement, spec.paths, environment) as findings:
            driver.send(findings)
            return dict(json.loads(placement.rendezvous.get(CLEARED)))
    except (ConnectionError, http.client.HTTPException):
        return None  # The driver has ended the attempt, and says why.


def _watch(process: subprocess.Popen[bytes], signs: vitals.Vitals, worker: Channel, driver: Channel) -> None:
    tail: deque[str] = deque(maxlen=_TAIL_LINES)
    # Kept apart from the tail, which an abort fills with the stacks of all threads.
    nccl_aborts: deque[str] = deque(maxlen=1)
    ended = threading.Event()

    def relay_events() -> None:
        for event in worker:
            driver.send(event)

    def relay_output(output: IO[bytes]) -> None:
        while line := output.readline(_LINE_BYTES):
            tail.append(line.decode(errors="replace").rstrip())
            if nccl_errors.announces_abort(tail[-1]):
                nccl_aborts.append(tail[-1])
            driver.send({"kind": "output", "text": tail[-1]})

    def end_worker() -> None:
        if not ended.is_set():
            ended.set()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def end_with_link() -> None:
        for _ in driver:  # The driver asks for only one thing.
            driver.send({"kind": "stack", "text": signs.stack()})
        end_worker()

    def look_on() -> None:
        while not ended.wait(vitals.SECONDS):
            signs.sample()
            if signs.is_frozen():
                driver.send({"kind": "frozen"})

    relays = [_start(relay_events), _start(relay_output, process.stdout)]
    _start(end_with_link)
    _start(look_on)
    try:
        code = process.wait()
    finally:
        end_worker()  # Also ends whatever the worker started.
    out_of_memory = code == -signal.SIGKILL and signs.kernel_ran_out()
    for relay in relays:
        relay.join(timeout=None if relay is relays[0] else 5)
    exited = {"kind": "exited", "code": code, "out_of_memory": out_of_memory, "tail": "\n".join(tail)}
    if code == -signal.SIGABRT and nccl_aborts:
        exited["nccl_abort"] = nccl_aborts[0]
    driver.send(exited)


def _link(rendezvous: Rendezvous, rank_info: RankInfo) -> socket.socket:
    try:
        connection = socket.create_connection((rendezvous.host, rendezvous.port), timeout=20)
    except OSError as error:
        raise UsageError(
            f"The task on {rank_info.host} cannot reach the driver at {rendezvous.host}:{rendezvous.port} ({error}). "
            "Set spark.driver.host to an address that executors can reach, and open the driver's ports to them."
        ) from None
    connection.settimeout(None)
    keep_alive(connection)
    connection.sendall(f"POST /{rendezvous.secret}/link/{rank_info.rank} HTTP/1.0\r\n\r\n".encode())
    return connection


def _environment(placement: Placement, import_paths: tuple[str, ...]) -> dict[str, str]:
    rank_info = placement.rank_info
    # Spark puts a large jar on the path, which would be searched on every import.
    paths = [path for path in (*sys.path, *import_paths) if path and not path.endswith(".jar")]
    defaults = {"GLOO_SOCKET_IFNAME": placement.interface, "NCCL_SOCKET_IFNAME": f"={placement.interface}"}
    settings = {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)),
        "PYTHONUNBUFFERED": 1,
        "CUDA_VISIBLE_DEVICES": ",".join(placement.gpus) if placement.cuda else "",
        "OMP_NUM_THREADS": placement.cores,
        "RANK": rank_info.rank,
        "WORLD_SIZE": rank_info.size,
        "LOCAL_RANK": rank_info.local_rank,
        "LOCAL_WORLD_SIZE": rank_info.local_size,
    }
    if placement.cuda:
        defaults["NCCL_DEBUG"] = "WARN"  # Otherwise NCCL gives no reason for its errors.
    if "CONTAINER_ID" in os.environ and os.path.isdir("tmp"):
        # A YARN container's own folder is on the node's data disks, and is cleared when it ends.
        defaults["TMPDIR"] = os.path.abspath("tmp")
    return defaults | dict(os.environ) | {name: str(value) for name, value in settings.items()}


def _start(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
