"""What a task can learn about its worker process from the outside."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import platform
import re
import signal
import time
from collections import deque
from pathlib import Path
from typing import IO

import psutil

SAMPLE_SECONDS = 0.5
STACK_SECONDS = 5.0  # How long a worker gets to write its stack.
_FROZEN_SECONDS = 2
_POLL_SECONDS = 0.2
# The system call that signals one thread. glibc has no function for it before 2.30.
_TGKILL = {("Linux", "x86_64"): 234, ("Linux", "aarch64"): 131}


def offer_stack(descriptor: int) -> None:
    """Have this process write its stack to a file when `Vitals.stack` asks. That needs no GIL, so a stuck one can."""
    # To read the frames of another thread while it runs can crash the process.
    faulthandler.register(signal.SIGUSR1, descriptor, all_threads=False)


class Vitals:
    """Watches a worker's process, which has called `offer_stack` with the file `stacks`."""

    def __init__(self, pid: int, stacks: IO[bytes]) -> None:
        self._process = psutil.Process(pid)
        self._stacks = stacks
        self._stopped_samples = 0
        self._oom_kills = deque([_oom_kills()], maxlen=4)

    def sample(self) -> None:
        """Look at the process. Call this every SAMPLE_SECONDS."""
        self._oom_kills.append(_oom_kills())
        with contextlib.suppress(psutil.Error):
            self._stopped_samples = self._stopped_samples + 1 if self._process.status() == psutil.STATUS_STOPPED else 0

    def is_frozen(self) -> bool:
        """Tell whether a signal has kept the process stopped for some time."""
        return self._stopped_samples * SAMPLE_SECONDS >= _FROZEN_SECONDS

    def kernel_ran_out(self) -> bool:
        """Tell whether the kernel has just killed some process on this host for lack of memory."""
        return _oom_kills() > self._oom_kills[0]

    def stack(self) -> str:
        """Give the main thread's Python stack, innermost call first. A frozen worker is woken to give it."""
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            _signal_main_thread(self._process.pid, signal.SIGUSR1)
            self._process.resume()
        text = b""
        deadline = time.monotonic() + STACK_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            earlier = text
            text = os.pread(self._stacks.fileno(), 2**20, 0)
            if text and text == earlier:
                break
        _heading, _, frames = text.decode(errors="replace").rstrip().partition("\n")
        return frames


def _signal_main_thread(pid: int, number: int) -> None:
    """Signal a process's main thread. A signal to a stopped process would go to whichever thread wakes first."""
    if tgkill := _TGKILL.get((platform.system(), platform.machine())):
        ctypes.CDLL(None).syscall(tgkill, pid, pid, number)
    else:
        os.kill(pid, number)


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0
