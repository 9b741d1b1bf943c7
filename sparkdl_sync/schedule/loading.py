"""How many processes decode a worker's photographs, and how many batches they keep ready."""

from __future__ import annotations

from sparkdl_sync.config.schema import Loader

# The host runs at most this many micro-batches ahead of its GPU. Their slots in the ring are not yet free.
BATCHES_IN_TRANSIT = 4
# Small batches would otherwise run thousands ahead, and slow the first steps for no gain.
MOST_BATCHES_AHEAD = 256
# At about 550 images a second each, these feed ResNet-50 on any GPU.
_MOST_DEFAULT_PROCESSES = 16


def decoding_processes(loader: Loader, cores: int, *, cuda: bool) -> int:
    """Give the number of a worker's decoding processes. With none, it decodes in threads."""
    if loader.processes is not None:
        return loader.processes
    if not cuda or loader.threads:
        return 0
    # One core is left for training and for reading.
    return min(max(cores - 1, 1), _MOST_DEFAULT_PROCESSES)


def ring_slots(loader: Loader, batch_bytes: int, processes: int) -> int:
    """Give the number of batches in a ring: those that fit in the budget, and enough to keep every process busy."""
    in_budget = min(loader.prefetch_mb * 2**20 // batch_bytes, MOST_BATCHES_AHEAD)
    return max(in_budget, BATCHES_IN_TRANSIT + 1 + processes)
