"""Moves batches to a GPU while it computes on the batch before."""

from __future__ import annotations

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.schedule.loading import BATCHES_IN_TRANSIT

# CUDA must never keep an address pinned that has been unmapped, so these last as long as the process.
_pinned: list[NDArray[np.uint8]] = []


class Transfer:
    """Copies on a stream of its own. When `to_device` returns, all but the last BATCHES_IN_TRANSIT have arrived."""

    def __init__(self) -> None:
        self._copies = torch.cuda.Stream()
        self._arrivals: deque[torch.cuda.Event] = deque()

    def to_device(self, batch: Batch) -> Batch:
        """Start to copy a batch, and make the computing stream wait for it."""
        computing = torch.cuda.current_stream()
        with torch.cuda.stream(self._copies):
            moved = batch.map(lambda tensor: tensor.cuda(non_blocking=True))
        computing.wait_stream(self._copies)
        for tensor in moved.tensors():
            tensor.record_stream(computing)
        # A blocking event lets the host sleep, which leaves its core to a decoder.
        self._arrivals.append(computing.record_event(torch.cuda.Event(blocking=True)))
        if len(self._arrivals) > BATCHES_IN_TRANSIT:
            self._arrivals.popleft().synchronize()
        return moved

    def finish(self) -> None:
        """Wait until no copy still reads the host's memory."""
        self._copies.synchronize()


def pin(memory: NDArray[np.uint8]) -> bool:
    """Let the GPU copy straight from this memory, and say whether CUDA agreed."""
    # CUDA keeps a failure as the thread's last error, which would fail that thread's next kernel.
    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(torch.cuda.cudart().cudaHostRegister, memory.ctypes.data, memory.nbytes, 0).result()
    _pinned.append(memory)
    return int(status) == 0
