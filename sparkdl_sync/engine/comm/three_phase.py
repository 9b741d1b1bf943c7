"""Sums within each host, then over a ring of the hosts' first workers, and shares the result back."""

from __future__ import annotations

import functools
from collections import deque

import torch
from torch import Tensor

from sparkdl_sync.engine.comm.background import Background
from sparkdl_sync.engine.comm.collective import Pending, Ring
from sparkdl_sync.engine.comm.neighbours import Neighbours


class ThreePhase:
    def __init__(self, ring: Ring, neighbours: Neighbours) -> None:
        self.name = ring.name
        self.rank = ring.rank
        self.size = ring.size
        self._ring = ring
        self.neighbours = neighbours
        self._background = Background()
        self._put_off: deque[Tensor] = deque()

    def zeros(self, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.neighbours.zeros(length, dtype)

    def start_sum(self, tensor: Tensor, name: str) -> Pending:
        if self.neighbours.size < self.size:
            return self._background.start(functools.partial(self._across_hosts, tensor, name))
        # Within one host the cores do all the work, so starting early would gain nothing.
        self._put_off.append(tensor)
        return self

    def wait(self) -> None:
        while self._put_off:
            self.neighbours.sum(self._put_off.popleft(), for_all=True)

    def broadcast(self, tensor: Tensor, name: str) -> None:
        self._ring.broadcast(tensor, name)

    def close(self) -> None:
        self._ring.close()
        self.neighbours.close()

    def _across_hosts(self, tensor: Tensor, name: str) -> None:
        neighbours = self.neighbours
        if neighbours.size > 1:
            neighbours.sum(tensor, for_all=False)
        if neighbours.rank == 0:
            self._ring.start_leaders_sum(tensor, name).wait()
        if neighbours.size > 1:
            neighbours.share(tensor)
