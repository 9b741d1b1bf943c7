"""The reading process: it reads the rows that the training process asks for, and has its decoders decode them."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import os
import queue
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle
from typing import NamedTuple

from sparkdl_sync.columns.encoder import Decode, Decoding, Rows
from sparkdl_sync.dataset.loading.prefetch import Prefetcher
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.errors import WorkerLostError
from sparkdl_sync.orphans import die_with_parent
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.storage import retries

# The question of which storage operation the reading process is waiting for.
AWAITED = "awaited"


@dataclass(frozen=True)
class Source:
    """One split to serve."""

    open_reader: Callable[[], SplitReader]
    decoding: Decoding
    budget: int  # the most stored bytes that may wait for a decoder
    storage_seconds: float | None  # how long a failing read is repeated


class Request(NamedTuple):
    """Asks for one micro-batch to be decoded into the ring."""

    batch: MicroBatch
    offset: int  # of the slot for its pixels, in the shared memory file


def main() -> None:
    """Serve each source that arrives on the control connection, until the training process closes that."""
    die_with_parent()
    faulthandler.enable()
    warnings.filterwarnings("ignore", module="PIL")
    control_socket, memory_file, count = map(int, sys.argv[1:])
    control = Connection(control_socket)
    decoders = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = control.recv()
            if message == AWAITED:
                control.send(retries.oldest_operation())
                continue
            # Unpickling the first source has imported all that the decoders need.
            decoders = decoders or Decoders(count, memory_file)
            channel = Connection(recv_handle(control))
            threading.Thread(target=_serve, args=(channel, message, decoders), daemon=True).start()
    # Exit handlers would wait for reads that may never end.
    os._exit(0)


def _serve(channel: Connection, source: Source, decoders: Decoders) -> None:
    """Answer each request in turn with its other columns, once its pixels are in the ring.

    After an error, that is the answer to every request.
    """
    with contextlib.suppress(ConnectionError), channel, contextlib.ExitStack() as stack:
        if source.storage_seconds is not None:
            # The training process says what is awaited.
            stack.enter_context(retries.retrying(source.storage_seconds, lambda _: None))
        prefetcher = Prefetcher(_jobs(_requests(channel), source, decoders), decoders.count, source.budget)
        stack.callback(prefetcher.close)
        try:
            for columns in prefetcher:
                channel.send(columns)
        except Exception as error:
            while True:
                channel.send(error)


def _requests(channel: Connection) -> Iterator[Request]:
    """Receive in a thread, so that the training process never waits to send while storage is slow."""
    received: queue.SimpleQueue[Request | None] = queue.SimpleQueue()

    def receive() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                for request in channel.recv():
                    received.put(request)
        received.put(None)

    threading.Thread(target=receive, daemon=True).start()
    return iter(received.get, None)


def _jobs(requests: Iterator[Request], source: Source, decoders: Decoders) -> Iterator[tuple[int, Callable[[], Rows]]]:
    def decode(request: Request, images: list[bytes], others: Rows) -> Rows:
        decoders.decode(source.decoding.decode, request, images)
        return others

    reader = source.open_reader()
    for request in requests:
        rows = reader.rows(request.batch)
        images = rows.pop(source.decoding.column)
        yield sum(map(len, images)), functools.partial(decode, request, images, rows)


class Decoders:
    """Forks the decoders, which then share one import of torch. Make it before any thread has started."""

    def __init__(self, count: int, memory_file: int) -> None:
        self.count = count
        self._idle: queue.SimpleQueue[tuple[BaseProcess, Connection]] = queue.SimpleQueue()
        # A collection would write to every shared object, and so copy its page.
        gc.freeze()
        context = multiprocessing.get_context("fork")
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_keep_decoding, args=(theirs, memory_file, os.getpid()), daemon=True)
            process.start()
            theirs.close()
            self._idle.put((process, ours))

    def decode(self, decode: Decode, request: Request, images: list[bytes]) -> None:
        """Wait until a decoder has written the pixels into their slot. Several threads may call this at once."""
        process, connection = self._idle.get()
        try:
            connection.send((decode, request, images))
            error = connection.recv()
        except (EOFError, ConnectionError):
            process.join()
            raise lost("A decoding process", process.exitcode or 0) from None
        finally:
            self._idle.put((process, connection))
        if error is not None:
            raise error


def lost(who: str, exit_code: int) -> WorkerLostError:
    """Make the error for one of the loader's processes that has ended."""
    how = f"was killed ({signal.strsignal(-exit_code)})" if exit_code < 0 else f"exited with code {exit_code}"
    return WorkerLostError(
        f"{who} of the loader {how}. If memory is short, lower loader.processes; with 0, threads decode.",
        crashed=-exit_code not in (signal.SIGKILL, signal.SIGTERM),
    )


def _keep_decoding(connection: Connection, memory_file: int, parent: int) -> None:
    die_with_parent()
    while os.getppid() == parent:
        decode, request, images = connection.recv()
        try:
            # Were the ring mapped here, YARN would count its pages once more for every decoder.
            os.pwrite(memory_file, decode(request.batch, images).data, request.offset)
        except Exception as error:
            connection.send(error)
        else:
            connection.send(None)
