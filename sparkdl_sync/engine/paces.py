"""Lets every worker know how quickly each one computes. The numbers travel with the gradients."""

from __future__ import annotations

import torch
from torch import Tensor


class Paces:
    """`sums` has a number for each worker, and is summed with the gradients. Each worker fills only its own."""

    def __init__(self, sums: Tensor, rank: int) -> None:
        self._sums = sums
        self._own = sums[rank]
        self._in_transit: tuple[Tensor, torch.cuda.Event] | None = None

    def offer(self, seconds: float) -> None:
        """Give this worker's seconds for a micro-batch, before the exchange."""
        self._own.fill_(seconds)

    def read(self) -> list[float]:
        """Give all the paces, after the exchange. On a GPU they are a step old, so that it never runs out of work."""
        if not self._sums.is_cuda:
            return self._sums.tolist()
        earlier = self._in_transit
        copy = torch.empty(len(self._sums), pin_memory=True).copy_(self._sums, non_blocking=True)
        self._in_transit = (copy, torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)))
        if earlier is None:
            return []
        paces, arrival = earlier
        arrival.synchronize()
        return paces.tolist()
