"""The torch.distributed back end: Gloo on CPUs, NCCL on GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from sparkdl_sync.engine.comm.collective import Done, Pending, Ring
from sparkdl_sync.engine.comm.placement import EXCHANGE_SECONDS, Placement, Rendezvous
from sparkdl_sync.torch_private import Store


class _DriverStore(Store):
    """Meets through the driver. torch's own TCPStore would listen on every address, with no secret."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__()
        self._rendezvous = rendezvous

    def set(self, key: str, value: str | bytes) -> None:
        self._rendezvous.put(f"torch/{key}", value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._rendezvous.get(f"torch/{key}")

    def add(self, key: str, value: int) -> int:
        return self._rendezvous.add(f"torch/{key}", value)

    def check(self, keys: list[str]) -> bool:
        return all(self._rendezvous.peek(f"torch/{key}") is not None for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class TorchGroup(Ring):
    name = "torch"

    def __init__(self, placement: Placement, leaders: Sequence[int] = ()) -> None:
        self.rank = placement.rank_info.rank
        self.size = placement.rank_info.size
        # torch holds only the C++ half of the store, so the Python half must be kept alive here.
        self._store = _DriverStore(placement.rendezvous)
        backend = "cpu:gloo,cuda:nccl" if placement.cuda else "gloo"
        timeout = timedelta(seconds=EXCHANGE_SECONDS)
        dist.init_process_group(backend, store=self._store, rank=self.rank, world_size=self.size, timeout=timeout)
        self._leaders: Any = dist.new_group(list(leaders), timeout) if len(leaders) > 1 else None

    def start_sum(self, tensor: Tensor, name: str) -> Pending:
        work = dist.all_reduce(tensor, async_op=True) if self.size > 1 else None
        return work or Done()

    def start_leaders_sum(self, tensor: Tensor, name: str) -> Pending:
        return dist.all_reduce(tensor, group=self._leaders, async_op=True) or Done()

    def start_sum_for(self, tensor: Tensor, name: str, root: int) -> Pending:
        return dist.reduce(tensor, dst=root, async_op=True) or Done()

    def start_broadcast(self, tensor: Tensor, name: str, root: int) -> Pending:
        return dist.broadcast(tensor, src=root, async_op=True) or Done()

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
