"""Entry points for gangs. They import no torch, and so start quickly."""

import os
import resource
import signal
import subprocess
import threading
import time

from sparkdl_sync.engine.heartbeat import Heartbeat


def report(job, place, emit):
    print(f"hello from {place.rank_info.rank}")
    return job, place.rank_info.rank, place.interface


def blurt(job, place, emit):
    print("the secret is", place.rendezvous.secret)
    print(place)
    return place.rendezvous.secret


def hang(job, place, emit):
    def hang_here():
        time.sleep(600)

    heartbeat = Heartbeat()
    heartbeat.start(place, emit)
    place.rendezvous.put(f"up{place.rank_info.rank}", b"")
    place.rendezvous.get(f"up{1 - place.rank_info.rank}")
    heartbeat.move()
    if place.rank_info.rank == 1:
        hang_here()
    heartbeat.reach_exchange()
    time.sleep(600)


def allocate(job, place, emit):
    return len(bytearray(job))


def misbehave(job, place, emit):
    helper = subprocess.Popen(["sleep", "600"])
    emit({"kind": "pids", "pids": [os.getpid(), helper.pid]})
    place.rendezvous.put(f"up{place.rank_info.rank}", b"")
    place.rendezvous.get(f"up{1 - place.rank_info.rank}")
    if place.rank_info.rank == 0:
        if job == "late":
            raise RuntimeError("Connection reset by peer")
        time.sleep(600)
    time.sleep(0.8)
    if job == "killed":
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)
    raise KeyError("the real cause")


def read_environment(names, place, emit):
    return [os.environ.get(name) for name in names]


def abort_after_saying(line, place, emit):
    """Abort with many threads, whose stacks are then printed after the line."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for _ in range(20):
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    print(line)
    os.abort()


def step_and_raise(job, place, emit):
    steps, message = job
    for step in range(1, steps + 1):
        emit({"kind": "step", "step": step, "epoch": 1, "train_loss": 1.0})
    raise RuntimeError(message)
