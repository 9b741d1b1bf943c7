"""The decoding processes, as the reading process sees them."""

from __future__ import annotations

import gc
import multiprocessing
import os
import queue
import signal
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from sparkdl_sync.columns.encoder import Decode
from sparkdl_sync.dataset.loading.processes.messages import Request
from sparkdl_sync.errors import WorkerLostError
from sparkdl_sync.orphans import die_with_parent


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
            process = context.Process(target=_serve, args=(theirs, memory_file, os.getpid()), daemon=True)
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


def _serve(connection: Connection, memory_file: int, parent: int) -> None:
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
