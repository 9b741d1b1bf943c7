"""What the workers of these tests run. None of it imports torch."""

import os
import resource
import signal
import subprocess
import threading
import time

from sparkdl_sync.runs.messages import Message, Notice, StepTaken, WriteRequest
from tests.cluster.launch.messages import beat


class Started(Message):
    pids: list[int]


def report(value, placement, send):
    print(f"hello from {placement.rank_info.rank}")
    return value, placement.rank_info.rank, placement.interface


def print_secret(_, placement, send):
    print("the secret is", placement.rendezvous.secret)
    print(placement)
    return placement.rendezvous.secret


def hang(_, placement, send):
    """Rank 0 reaches an exchange that rank 1 never does. Both keep their heartbeats."""
    rank = placement.rank_info.rank

    def keep_beating():
        while True:
            send(beat(exchanges=1 - rank))
            time.sleep(0.1)

    def hang_here():
        time.sleep(600)

    _meet(placement)
    threading.Thread(target=keep_beating, daemon=True).start()
    if rank == 1:
        hang_here()
    time.sleep(600)


def allocate(size, placement, send):
    return len(bytearray(size))


def misbehave(how, placement, send):
    helper = subprocess.Popen(["sleep", "600"])
    send(Started([os.getpid(), helper.pid]))
    _meet(placement)
    if placement.rank_info.rank == 0:
        if how == "late":
            raise RuntimeError("Connection reset by peer")
        time.sleep(600)
    if how == "late":
        time.sleep(0.8)
    if how == "killed":
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)
    raise KeyError("the real cause")


def read_environment(names, placement, send):
    return [os.environ.get(name) for name in names]


def write_when_allowed(file, placement, send):
    send(Notice("before"))
    send(WriteRequest())
    file.touch()


def raise_error(error, placement, send):
    raise error


def abort_after_saying(line, placement, send):
    """Abort with many threads, whose stacks are then printed after the line."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for _ in range(20):
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    print(line)
    os.abort()


def step_and_raise(argument, placement, send):
    steps, message = argument
    for step in range(1, steps + 1):
        send(StepTaken(step, epoch=1, lr=0.1, train_loss=1.0))
    raise RuntimeError(message)


def _meet(placement):
    """Wait until both workers have come this far."""
    placement.rendezvous.put(f"up{placement.rank_info.rank}", b"")
    placement.rendezvous.get(f"up{1 - placement.rank_info.rank}")
