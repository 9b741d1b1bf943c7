"""What each task does: it starts a worker process, relays its messages and output, and ends it.

The worker is a fresh process because Spark reuses its Python workers, and Horovod cannot be
initialised twice in one.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO

from sparkdl_sync.cluster.launch import child, control, nccl_errors, peer_access, results, vitals
from sparkdl_sync.cluster.launch.channel import Channel, pack
from sparkdl_sync.cluster.launch.link import HubAddress, open_link
from sparkdl_sync.cluster.launch.probe import probe
from sparkdl_sync.cluster.launch.store_proxy import StoreProxy
from sparkdl_sync.engine.comm import network
from sparkdl_sync.engine.comm.placement import Placement, Rendezvous, RendezvousError
from sparkdl_sync.environ import SLEEPING_THREADS
from sparkdl_sync.runs.traffic import Site
from sparkdl_sync.schedule.ranks import RankInfo
from sparkdl_sync.storage import Location

# glibc returns large tensors to the kernel, which then clears and maps every page anew in each step. This keeps
# them. Without the caches of small blocks, freed ones merge again; with them, the heap grows to twice its size.
_MALLOC_SETTINGS = ("mmap_max=0", f"trim_threshold={2**40}", "tcache_count=0", "mxfast=0")
KEEP_MEMORY = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC_SETTINGS)}
_LAST_LINES = 30
_LINE_BYTES = 8192
# A process that has left the worker's group may hold its output open for ever.
_OUTPUT_SECONDS = 5

StartProcess = Callable[[int, int, Mapping[str, str]], subprocess.Popen[bytes]]


@dataclass(frozen=True)
class GangSpec:
    """What every task of a gang is told."""

    hub: HubAddress
    job: str  # packed, because a task must not import what a job holds
    own_loop: bool  # whether the job is a user's function
    paths: tuple[Location, ...]  # that every task must be able to see
    interface: str | None
    ports: range
    site: Site


@dataclass(frozen=True)
class TaskResources:
    """What the launcher gave one task."""

    rank_info: RankInfo
    cores: int
    gpus: tuple[str, ...]
    cuda: bool
    import_paths: tuple[str, ...] = ()
    executor: str = ""  # Spark's id for it, where that is known


def start_interpreter(channel: int, stacks: int, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Start a worker in a fresh Python and a session of its own, with the two descriptors that `child.main` takes."""
    return subprocess.Popen(
        [sys.executable, "-c", f"from {child.__name__} import main; main({channel}, {stacks})"],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=(channel, stacks),
        start_new_session=True,
    )


def supervise(spec: GangSpec, resources: TaskResources, start_process: StartProcess = start_interpreter) -> str | None:
    """Do one task's part in an attempt. When this returns, its worker has ended.

    Give the digest of the worker's result, if it had one. The launcher must take it to the driver, and not by the hub.
    """
    link = open_link(spec.hub, resources.rank_info)
    if link is None:
        return None
    # The address spares the proxy a look-up of the driver's name.
    hub = replace(spec.hub, host=link.driver_address)
    with contextlib.closing(Channel(link)) as driver, contextlib.closing(StoreProxy(hub)) as proxy:
        placement = _placement(spec, resources, link.own_address, proxy.rendezvous)
        environment = _environment(placement, resources.import_paths)
        if not placement.cuda and not spec.own_loop:
            environment = KEEP_MEMORY | environment
        proceed = _await_clearance(placement, resources.executor, spec.paths, environment, driver)
        if proceed is None:
            return None
        if proceed.disable_p2p:
            environment.setdefault(peer_access.DISABLE_P2P, "1")
        start = control.Start(pack(placement), spec.job)
        return _run_worker(resources.rank_info.rank, start, environment, driver, start_process)


def _placement(spec: GangSpec, resources: TaskResources, routed_address: str, rendezvous: Rendezvous) -> Placement:
    interface, address = network.choose_interface(routed_address, spec.interface)
    return Placement(
        rank_info=resources.rank_info,
        rendezvous=rendezvous,
        address=address,
        interface=interface,
        ports=spec.ports,
        cores=resources.cores,
        gpus=resources.gpus,
        cuda=resources.cuda,
        certificate=spec.hub.certificate,
        site=spec.site,
    )


def _run_worker(
    rank: int, start: control.Start, environment: Mapping[str, str], driver: Channel, start_process: StartProcess
) -> str | None:
    """Start a worker, relay between it and the driver until it has ended, and give the digest of its result."""
    our_end, workers_end = socket.socketpair()
    with contextlib.closing(Channel(our_end)) as worker, tempfile.TemporaryFile() as stacks:
        with workers_end:
            process = start_process(workers_end.fileno(), stacks.fileno(), environment)
        with process:
            relay = _Relay(rank, process, stacks, worker, driver)
            worker.send(start)
            relay.run()
    return relay.digest


def _await_clearance(
    placement: Placement, executor: str, paths: Sequence[Location], environment: Mapping[str, str], driver: Channel
) -> control.Proceed | None:
    """Report on this host, and wait until the driver has judged the whole gang. Give None if no worker is to start."""
    try:
        with probe(placement, paths, environment) as findings:
            driver.send(replace(findings, executor=executor))
            answer = next(iter(driver), None)
    except RendezvousError:
        return None  # The driver has ended the attempt, or will when it finds this link closed.
    return answer if isinstance(answer, control.Proceed) else None


class _Relay:
    """Stands between a running worker and the driver. It kills the worker when the driver's link ends."""

    def __init__(
        self, rank: int, process: subprocess.Popen[bytes], stacks: IO[bytes], worker: Channel, driver: Channel
    ) -> None:
        self._rank = rank
        self._process = process
        self._vitals = vitals.Vitals(process.pid, stacks)
        self._worker = worker
        self._driver = driver
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        # It is kept apart from the last lines, which an abort fills with the stacks of all threads.
        self._nccl_abort: str | None = None
        self._ended = threading.Event()
        self.digest: str | None = None  # of the worker's result

    def run(self) -> None:
        """Relay until the worker has ended, and then tell the driver how it did."""
        messages = _in_thread(self._relay_messages)
        output = _in_thread(self._relay_output)
        _in_thread(self._serve_driver)
        _in_thread(self._watch_vitals)
        try:
            code = self._process.wait()
        finally:
            self._kill_process_group()
        out_of_memory = code == -signal.SIGKILL and self._vitals.kernel_ran_out()
        messages.join()
        output.join(_OUTPUT_SECONDS)
        nccl_abort = self._nccl_abort if code == -signal.SIGABRT else None
        self._driver.send(control.Exited(self._rank, code, "\n".join(self._last_lines), out_of_memory, nccl_abort))

    def _relay_messages(self) -> None:
        for message in self._worker:
            if isinstance(message, control.Returned):
                self.digest = results.digest_of(message.value)
            self._driver.send(message)

    def _relay_output(self) -> None:
        assert self._process.stdout is not None
        while line := self._process.stdout.readline(_LINE_BYTES):
            text = line.decode(errors="replace").rstrip()
            self._last_lines.append(text)
            if nccl_errors.announces_abort(text):
                self._nccl_abort = text
            self._driver.send(control.Output(self._rank, text))

    def _serve_driver(self) -> None:
        for message in self._driver:
            if isinstance(message, control.StackRequest):
                self._driver.send(control.Stack(self._vitals.stack()))
            elif isinstance(message, control.WriteAllowed):
                self._worker.send(message)
        self._kill_process_group()

    def _watch_vitals(self) -> None:
        while not self._ended.wait(vitals.SAMPLE_SECONDS):
            self._vitals.sample()
            if self._vitals.is_frozen():
                self._driver.send(control.Frozen())

    def _kill_process_group(self) -> None:
        """Kill the worker and whatever it started. This is done once, because the group's id may be given out again."""
        if not self._ended.is_set():
            self._ended.set()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _environment(placement: Placement, import_paths: tuple[str, ...]) -> dict[str, str]:
    """Give the worker's environment: our defaults, then the task's own variables, and last what must be so."""
    rank_info = placement.rank_info
    defaults = {"GLOO_SOCKET_IFNAME": placement.interface, "NCCL_SOCKET_IFNAME": f"={placement.interface}"}
    if placement.cuda:
        defaults["NCCL_DEBUG"] = "WARN"  # Otherwise NCCL gives no reason for its errors.
    if "CONTAINER_ID" in os.environ and os.path.isdir("tmp"):
        # A YARN container's own folder is on the node's data disks, and is cleared when it ends.
        defaults["TMPDIR"] = os.path.abspath("tmp")
    # Spark puts a large jar on the path, which would be searched on every import.
    paths = [path for path in (*sys.path, *import_paths) if path and not path.endswith(".jar")]
    required = {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)),
        "PYTHONUNBUFFERED": 1,
        "CUDA_VISIBLE_DEVICES": ",".join(placement.gpus) if placement.cuda else "",
        "OMP_NUM_THREADS": placement.cores,
        "RANK": rank_info.rank,
        "WORLD_SIZE": rank_info.size,
        "LOCAL_RANK": rank_info.local_rank,
        "LOCAL_WORLD_SIZE": rank_info.local_size,
    }
    return SLEEPING_THREADS | defaults | dict(os.environ) | {name: str(value) for name, value in required.items()}


def _in_thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread
