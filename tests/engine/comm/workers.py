"""What the workers of these tests run."""

import os
import signal

import torch

from sparkdl_sync.engine.comm import neighbours
from sparkdl_sync.runs.messages import Notice
from sparkdl_sync.worker.entries import joined

# Empty, shorter than the gang, odd, and of several pieces.
SHAPES = [(0,), (1,), (7, 3), (neighbours.STAGE_BYTES // 2 + 5,)]
KINDS = [torch.float32, torch.float64, torch.float16, torch.int64]


def terms(rank):
    generator = torch.Generator().manual_seed(rank)
    return [torch.randint(-99, 99, shape, generator=generator).to(kind) for shape in SHAPES for kind in KINDS]


def sums(backend, place, emit):
    """Whether every sum is right, and how they were made."""
    with joined(place, backend, emit, shared_memory=True) as collective:
        mine = terms(collective.rank)
        # And spans of tensors that lie in shared memory.
        mine += [collective.zeros(t.numel() + 3, t.dtype, t.device)[3:].view(t.shape).copy_(t) for t in mine]
        for pending in [collective.start_sum(tensor, str(number)) for number, tensor in enumerate(mine)]:
            pending.wait()
        expected = 2 * list(map(sum, zip(*map(terms, range(collective.size)), strict=True)))
        return all(map(torch.equal, mine, expected)), type(collective).__name__


def die_between_sums(victim, place, emit):
    with joined(place, "torch", emit, shared_memory=True) as collective:
        collective.start_sum(torch.ones(9), "first").wait()
        if collective.rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            collective.start_sum(torch.ones(9), "second").wait()
        except Exception as error:
            emit(Notice(f"{type(error).__name__}: {error}"))
            raise
