"""The reading process: it reads the rows that the training process asks for, and has them decoded."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import queue
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from sparkdl_sync.columns.encoder import Rows
from sparkdl_sync.dataset.loading.prefetch import Prefetcher
from sparkdl_sync.dataset.loading.processes.decoders import Decoders
from sparkdl_sync.dataset.loading.processes.messages import AWAITED, Request, Source
from sparkdl_sync.orphans import die_with_parent
from sparkdl_sync.storage import retries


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
