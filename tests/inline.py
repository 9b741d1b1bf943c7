"""Runs a gang of one worker in the test's own process, which takes milliseconds where a launch takes seconds."""

import contextlib
import os
import pickle
from types import SimpleNamespace
from unittest import mock

import cloudpickle
import torch

from sparkdl_sync.driver import attempts
from sparkdl_sync.engine.comm.collective import Alone
from sparkdl_sync.engine.heartbeat import Heartbeat
from sparkdl_sync.tasks.inputs import kept_randomness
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
            mock.patch.dict(os.environ),
            kept_randomness(),
        ):
            yield SimpleNamespace(workers=1, restarts=False, is_alive=lambda: True, room=lambda: 1)
    finally:
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode("default")


def _run_gang(launcher, entry, job, on_event, *_):
    def emit(event):
        on_event(event | {"from": 0})

    emit({"kind": "cleared", "findings": [{"host": "localhost", "gpus": []}]})
    place = SimpleNamespace(cores=1, cuda=False)
    return [entries.train(pickle.loads(cloudpickle.dumps(job)), place, emit)]
