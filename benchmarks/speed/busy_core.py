"""Makes the second of two workers slow, by binding it to a core that a busy loop is using."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

_CORES = sorted(os.sched_getaffinity(0))


def bind(pid: int, rank: int) -> None:
    """Bind a process's main thread, which computes. Its other threads may run on any core."""
    os.sched_setaffinity(pid, {_CORES[rank]})


@contextlib.contextmanager
def busy_loop() -> Iterator[None]:
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as loop:
        try:
            bind(loop.pid, 1)
            yield
        finally:
            loop.kill()


@contextlib.contextmanager
def binding_workers(run: Path) -> Iterator[None]:
    """Bind a run's two workers as soon as its status names them."""
    has_ended = threading.Event()

    def watch() -> None:
        status = run / "status.json"
        while not has_ended.wait(0.2):
            if status.exists() and len(workers := json.loads(status.read_text())["workers"]) == 2:
                for worker in workers:
                    bind(worker["pid"], worker["rank"])
                return

    threading.Thread(target=watch).start()
    try:
        yield
    finally:
        has_ended.set()
