"""Starts workers by forking a server that has imported torch, which spares each of them seconds of importing.

The supervisor, the channel, the hub and the collectives are the real ones. What a process reads only as it starts or
imports is the server's, such as LD_LIBRARY_PATH and the seed of hashes. A test of that needs `LocalLauncher`.
"""

import functools
import gc
import importlib
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback

from deploy.local_launcher import LocalLauncher
from sparkdl_sync.cluster.launch import child, supervisor

_starting = threading.Lock()


class ForkedLauncher(LocalLauncher):
    """A gang of plain processes that start in a fraction of a second. A worker on a GPU gets a fresh interpreter."""

    def start_process(self, channel, stacks, environment):
        if environment["CUDA_VISIBLE_DEVICES"]:
            return super().start_process(channel, stacks, environment)
        return _ForkedProcess(channel, stacks, environment)


class _ForkedProcess:
    """Has as much of `subprocess.Popen` as a supervisor uses."""

    def __init__(self, channel, stacks, environment):
        output, workers_output = os.pipe()
        ours, theirs = socket.socketpair()
        with _starting, theirs:
            socket.send_fds(_server(), [b"."], [theirs.fileno(), workers_output, channel, stacks])
        os.close(workers_output)
        self.stdout = os.fdopen(output, "rb")
        with ours:
            ours.sendall(json.dumps({"environment": environment, "folder": os.getcwd()}).encode() + b"\n")
            self._replies = ours.makefile()
        self.pid = int(self._replies.readline())

    def wait(self):
        return int(self._replies.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._replies.close()
        self.stdout.close()


@functools.cache
def _server():
    """Start this process's server, and give the socket for requests. The server ends when that is closed."""
    ours, theirs = socket.socketpair()
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": ""}
    variables["OMP_NUM_THREADS"] = "1"  # A pool of threads would not survive a fork.
    with theirs:
        subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
            env=supervisor.KEEP_MEMORY | dict(os.environ) | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return ours


def serve(descriptor):
    """Import what workers need, and then fork for each request."""
    gc.disable()
    importlib.import_module("sparkdl_sync.worker.entries")
    importlib.import_module("torchvision")
    if importlib.util.find_spec("horovod"):
        importlib.import_module("horovod.torch")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    requests = socket.socket(fileno=descriptor)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            requests.close()
            _exit_after(_wait_for_worker, *descriptors)
        for received in descriptors:
            os.close(received)
    os._exit(0)


def _wait_for_worker(replies, *descriptors):
    """Fork the worker, and report its exit code, which only a parent can learn."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = os.fork()
    if pid == 0:
        _exit_after(_become_worker, replies, *descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    _, status = os.waitpid(pid, 0)
    os.write(replies, b"%d\n" % os.waitstatus_to_exitcode(status))


def _become_worker(replies, output, channel, stacks):
    import numpy as np
    import torch

    os.setsid()
    with open(replies, "rb") as requests:
        request = json.loads(requests.readline())
        os.write(replies, b"%d\n" % os.getpid())
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[:] = ["", *os.environ["PYTHONPATH"].split(os.pathsep)]
    importlib.invalidate_caches()
    tempfile.tempdir = None
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    # Fresh processes draw different numbers, and tests rely on that to show that the ranks are made to agree.
    torch.seed()
    np.random.seed()
    child.main(channel, stacks)


def _exit_after(function, *arguments):
    """Keep a forked process from returning into the server's loop."""
    try:
        function(*arguments)
    except BrokenPipeError:
        pass  # The test has ended.
    except BaseException:
        traceback.print_exc()
    os._exit(1)
