"""The worker process: it runs one job, and reports the result or the error to its task."""

from __future__ import annotations

import base64
import contextlib
import faulthandler
import gc
import http.client
import os
import pickle
import pkgutil
import resource
import signal
import socket
import sys
import threading
import traceback
import uuid
from typing import Any

import cloudpickle

from sparkdl_sync.cluster.launch.channel import Channel
from sparkdl_sync.engine.comm.placement import EXCHANGE_SECONDS, RECEIPTS
from sparkdl_sync.errors import SparkdlError, WorkerLostError
from sparkdl_sync.orphans import die_with_parent
from sparkdl_sync.runs.events import Event

_LAUNCH_MODULES = (__name__, "sparkdl_sync.worker.entries")


def main() -> None:
    faulthandler.enable()
    # This handler needs no GIL, so it works in a worker that is stuck.
    faulthandler.register(signal.SIGUSR1, int(sys.argv.pop()))
    # Gloo opens sockets to every peer, and each spilled row group holds a descriptor.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    connection = socket.socket(fileno=int(sys.argv.pop()))
    connection.set_inheritable(False)
    channel = Channel(connection)
    order = next(iter(channel))
    _die_with_parent(channel)
    try:
        entry, place, payload = pickle.loads(base64.b64decode(order["work"]))

        def emit(event: Event) -> None:
            """With a "receipt", wait until the driver has dealt with this event, and so with all before it."""
            receipt = {"receipt": f"{RECEIPTS}{uuid.uuid4().hex}"} if event.get("receipt") else {}
            channel.send(event | receipt)
            if receipt:
                try:
                    place.rendezvous.get(receipt["receipt"], EXCHANGE_SECONDS)
                except (OSError, http.client.HTTPException) as error:
                    raise WorkerLostError(
                        f"Worker {place.rank_info.rank} lost touch with the driver: {error}"
                    ) from None

        result = _imported(entry)(pickle.loads(payload), place, emit)
        outcome: Event = {"kind": "returned", "value": base64.b64encode(cloudpickle.dumps(result)).decode()}
    except BaseException as error:
        outcome = _describe(error)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(ValueError, OSError):
            stream.flush()
    channel.send(outcome)
    # Exit handlers would wait on peers that may be gone.
    os._exit(0 if outcome["kind"] == "returned" else 1)


def _imported(entry: str) -> Any:
    """Importing torch makes many lasting objects, and looking for garbage among them takes a seventh of its time."""
    gc.disable()
    try:
        return pkgutil.resolve_name(entry)
    finally:
        gc.freeze()
        gc.enable()


def _describe(error: BaseException) -> Event:
    trace = error.__traceback__
    # Drop the frames of the launch itself, so that the traceback starts in the code that was asked for.
    while trace and trace.tb_next and trace.tb_frame.f_globals.get("__name__") in _LAUNCH_MODULES:
        trace = trace.tb_next
    return {
        "kind": "raised",
        "message": str(error),
        "summary": f"{type(error).__name__}: {error}",
        "traceback": "".join(traceback.format_exception(type(error), error, trace)),
        "exit_code": error.exit_code if isinstance(error, SparkdlError) else None,
        "lost": isinstance(error, WorkerLostError),
        "crashed": isinstance(error, WorkerLostError) and error.crashed,
    }


def _die_with_parent(channel: Channel) -> None:
    die_with_parent()

    def wait_for_end() -> None:
        for _ in channel:
            pass
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait_for_end, name="parent", daemon=True).start()
