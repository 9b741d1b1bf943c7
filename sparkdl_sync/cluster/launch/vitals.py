"""What a task can learn about its worker process from the outside."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from collections import deque
from pathlib import Path
from typing import IO

import psutil

SAMPLE_SECONDS = 0.5
_FROZEN_SECONDS = 2


class Vitals:
    """Watches a worker's process, which writes its threads' stacks to `stacks` on SIGUSR1."""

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
        with contextlib.suppress(psutil.Error):
            self._process.send_signal(signal.SIGUSR1)
            self._process.resume()
        text = b""
        for _ in range(20):
            time.sleep(0.05)
            earlier = text
            text = os.pread(self._stacks.fileno(), 2**20, 0)
            if text and text == earlier:
                break
        # faulthandler writes a paragraph for each thread, with a heading, and the main thread comes last.
        main_thread = text.decode(errors="replace").strip().split("\n\n")[-1]
        _, _, frames = main_thread.partition("\n")
        return frames


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0
