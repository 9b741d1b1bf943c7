"""Runs a gang of one worker in the test's own process, which takes milliseconds where a launch takes seconds."""

import contextlib
import gc
import os
import threading
from types import SimpleNamespace
from unittest import mock

import torch

from sparkdl_sync.cluster.launch import results
from sparkdl_sync.cluster.launch.channel import decode, encode, pack, unpack
from sparkdl_sync.cluster.launch.control import Cleared, Findings
from sparkdl_sync.driver import attempts
from sparkdl_sync.engine.comm.collective import Alone
from sparkdl_sync.engine.heartbeat import Heartbeat
from sparkdl_sync.engine.randomness import kept_randomness
from sparkdl_sync.runs.messages import Beat, WriteRequest
from sparkdl_sync.worker import entries


@contextlib.contextmanager
def in_this_process(request):
    """A source of gangs. The driver and the worker are the real ones, and the job is pickled as for a launch."""
    threads = torch.get_num_threads()
    try:
        with (
            mock.patch.object(attempts, "run_gang", _run_gang),
            mock.patch.object(entries, "joined", return_value=contextlib.nullcontext(Alone())),
            mock.patch.object(Heartbeat, "start"),
            mock.patch.object(gc, "freeze"),
            mock.patch.dict(os.environ),
            kept_randomness(),
        ):
            yield SimpleNamespace(workers=1, restarts=False, is_alive=lambda: True, room=lambda: 1, memory=None)
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)
        torch.set_deterministic_debug_mode("default")


def cleared():
    """Give the message by which a gang of one worker on CPUs passes its preflight."""
    return Cleared([Findings(0, "localhost", "127.0.0.1", "lo", 1, [], {}, [], [])])


def _run_gang(launcher, job, on_message, paths, monitoring):
    def send(message):
        if isinstance(message, Beat):
            monitoring.on_beat(0, message)
        elif isinstance(message, WriteRequest):
            allowed = threading.Event()
            monitoring.on_write_request(allowed.set)
            assert allowed.wait(60)
        else:
            on_message(decode(encode(message)))

    on_message(cleared())
    placement = SimpleNamespace(cores=1, cuda=False, rank_info=SimpleNamespace(local_size=1))
    result = unpack(pack(job)).execute(placement, send)
    return [results.load(results.dump(result, as_json=True), 0, as_json=True)]
