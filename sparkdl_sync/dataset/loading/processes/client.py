"""The loader's processes, as the training process sees them."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import multiprocessing
import os
import select
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle

import numpy as np

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.columns.encoder import Rows
from sparkdl_sync.dataset.loading.processes import server
from sparkdl_sync.dataset.loading.processes.server import AWAITED, Request, Source, lost
from sparkdl_sync.images.decode import Pixels
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.storage import retries

_SERVER = f"from {server.__name__} import main; main()"
_POLL_MILLISECONDS = 500


class LoaderProcesses:
    """One reading process and `count` decoding processes, which all the splits of a worker share.

    They start when the first ring is opened. They end at `close`, or with the thread that opened that ring.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._server: subprocess.Popen[bytes] | None = None

    def open_ring(self, source: Source, slots: int) -> Ring:
        """Make room for so many micro-batches of a source, and start to serve it."""
        if self._server is None:
            self._start()
        start = os.fstat(self._memory_file).st_size
        shape = (slots, *source.decoding.shape)
        length = ceil_div(math.prod(shape), mmap.PAGESIZE) * mmap.PAGESIZE
        os.ftruncate(self._memory_file, start + length)
        pixels: Pixels = np.ndarray(shape, np.uint8, mmap.mmap(self._memory_file, length, offset=start))
        ours, theirs = multiprocessing.Pipe()
        with theirs, self.noticing_loss():
            self._control.send(source)
            send_handle(self._control, theirs.fileno(), None)
        return Ring(self, ours, pixels, start)

    def awaited(self) -> retries.Operation | None:
        """Ask which storage operation the reading process is waiting for."""
        self._control.send(AWAITED)
        operation: retries.Operation | None = self._control.recv()
        return operation

    @contextlib.contextmanager
    def noticing_loss(self) -> Iterator[None]:
        """Explain a broken connection by how the reading process ended."""
        try:
            yield
        except (EOFError, ConnectionError):
            assert self._server is not None
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.wait(5)
            self._server.kill()
            raise lost("The reading process", self._server.wait()) from None

    def close(self) -> None:
        """End the processes. The next ring starts them again."""
        if self._server is not None:
            self._server.kill()
            self._server.wait()
            self._server = None
            self._control.close()
            os.close(self._memory_file)

    def _start(self) -> None:
        """Start a fresh interpreter, because a fork is not safe in a process that has threads or CUDA."""
        # The file has no name, so the size of /dev/shm does not matter, and nothing outlives a kill.
        self._memory_file = os.memfd_create("sparkdl-sync-ring")
        self._control, theirs = multiprocessing.Pipe()
        descriptors = [theirs.fileno(), self._memory_file]
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-c", _SERVER, *map(str, descriptors), str(self.count)],
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
            )


class Ring:
    """The decoded micro-batches of one split, in slots of shared memory that are used in turn."""

    def __init__(self, processes: LoaderProcesses, channel: Connection, pixels: Pixels, start: int) -> None:
        self.slots = pixels
        self._processes = processes
        self._channel = channel
        self._replies = select.poll()  # The connection's own poll makes a new selector at every call.
        self._replies.register(channel, select.POLLIN)
        self._start = start
        self._free_slots = itertools.cycle(range(len(pixels)))
        self._asked: deque[tuple[MicroBatch, int]] = deque()

    def batches(self, order: Iterable[MicroBatch], kept: int) -> Iterator[tuple[MicroBatch, Pixels, Rows]]:
        """Yield each micro-batch with its pixels and its other columns.

        The pixels are a view of their slot. They stay as they are while `kept` further batches are taken.
        """
        while self._asked:  # An earlier pass was left unfinished.
            self._take()
        remaining = iter(order)
        ahead = len(self.slots) - kept
        # Asking for several batches in one message costs this process less.
        at_once = max(ahead // 8, 1)
        while True:
            if (free := ahead - len(self._asked)) >= at_once:
                self._ask(itertools.islice(remaining, free))
            if not self._asked:
                return
            yield self._take()

    def _ask(self, batches: Iterable[MicroBatch]) -> None:
        requests = []
        for batch in batches:
            slot = next(self._free_slots)
            requests.append(Request(batch, self._start + slot * self.slots.strides[0]))
            self._asked.append((batch, slot))
        if requests:
            with self._processes.noticing_loss():
                self._channel.send(requests)

    def _take(self) -> tuple[MicroBatch, Pixels, Rows]:
        with self._processes.noticing_loss():
            is_ready = self._replies.poll(_POLL_MILLISECONDS)
            while not is_ready:
                # The watchdog excuses a wait for storage, and the user is told of it.
                with retries.in_flight(self._processes.awaited()):
                    is_ready = self._replies.poll(_POLL_MILLISECONDS)
            reply = self._channel.recv()
        if isinstance(reply, Exception):
            raise reply
        batch, slot = self._asked.popleft()
        return batch, self.slots[slot, : len(batch.samples)], reply
