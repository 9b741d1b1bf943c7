"""The worker process: it runs one job, and reports the result or the error to its task."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import resource
import signal
import socket
import sys
import threading
import traceback
from typing import NoReturn

from sparkdl_sync import worker
from sparkdl_sync.cluster.launch import results, vitals
from sparkdl_sync.cluster.launch.channel import Channel, unpack
from sparkdl_sync.cluster.launch.control import Raised, Returned, Start, WriteAllowed
from sparkdl_sync.errors import SparkdlError, WorkerLostError
from sparkdl_sync.orphans import die_with_parent
from sparkdl_sync.runs.messages import Message, WriteRequest
from sparkdl_sync.worker.importing import garbage_collection_paused


def main(channel_descriptor: int, stacks_descriptor: int) -> NoReturn:
    """Run the job that arrives on the channel, and exit. The other file is for this process's stack."""
    faulthandler.enable()
    vitals.offer_stack(stacks_descriptor)
    _raise_file_limit()
    connection = socket.socket(fileno=channel_descriptor)
    connection.set_inheritable(False)
    channel = Channel(connection)
    start = next(iter(channel))
    assert isinstance(start, Start)
    die_with_parent()
    outcome = _run(start, _TaskLink(channel))
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(ValueError, OSError):
            stream.flush()
    channel.send(outcome)
    # Exit handlers would wait on peers that may be gone.
    os._exit(0 if isinstance(outcome, Returned) else 1)


class _TaskLink:
    """Sends a job's messages to the task. When the task has gone, it kills this process and all that it started."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._allowed_writes = threading.Semaphore(0)
        self._requesting = threading.Lock()
        threading.Thread(target=self._listen, name="task link", daemon=True).start()

    def send(self, message: Message) -> None:
        if isinstance(message, WriteRequest):
            with self._requesting:
                self._channel.send(message)
                self._allowed_writes.acquire()
        else:
            self._channel.send(message)

    def _listen(self) -> None:
        for message in self._channel:
            if isinstance(message, WriteAllowed):
                self._allowed_writes.release()
        os.killpg(0, signal.SIGKILL)


def _run(start: Start, link: _TaskLink) -> Returned | Raised:
    placement = unpack(start.placement)
    try:
        with garbage_collection_paused():  # A job that holds a model imports torch here.
            job = unpack(start.job)
        result = job.execute(placement, link.send)
        return Returned(results.dump(result, as_json=job.returns_json))
    except BaseException as error:
        return Raised(
            rank=placement.rank_info.rank,
            message=str(error),
            summary=f"{type(error).__name__}: {error}",
            traceback=_traceback(error),
            error_kind=error.kind if isinstance(error, SparkdlError) else None,
            crashed=isinstance(error, WorkerLostError) and error.crashed,
        )


def _traceback(error: BaseException) -> str:
    """Format an error without the frames of the launch, so that it starts in the code that was asked for."""
    launch_modules = (__name__, f"{worker.__name__}.")
    trace = error.__traceback__
    while trace and trace.tb_next and trace.tb_frame.f_globals.get("__name__", "").startswith(launch_modules):
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, trace))


def _raise_file_limit() -> None:
    """Allow as many open files as may be. Gloo opens sockets to every peer, and each spilled row group is a file."""
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
