"""The Horovod back end. No other module imports horovod."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

import horovod.torch as hvd
from torch import Tensor

from sparkdl_sync.engine.comm.certificates import HOROVOD_PEM_FILE, HOROVOD_TLS_TAG, path_of
from sparkdl_sync.engine.comm.collective import Done, Pending, Ring
from sparkdl_sync.engine.comm.placement import EXCHANGE_SECONDS, Placement

# A GPU is idle from the end of a sum until the host notices, so it is asked more often.
_POLL_SECONDS = {"cpu": 0.0003, "cuda": 0.00002}


def has_nccl() -> bool:
    """Tell whether Horovod was built for GPUs."""
    return bool(hvd.nccl_built())


def has_tls() -> bool:
    """Tell whether Horovod was built to encrypt what it sends from a CPU."""
    return HOROVOD_TLS_TAG in metadata.version("horovod").split(".")


@dataclass(frozen=True)
class _Handle:
    number: int
    device: str

    def wait(self) -> None:
        # hvd.synchronize spins, which takes a core, and the GIL, from the threads that have work to do.
        while not hvd.poll(self.number):
            time.sleep(_POLL_SECONDS[self.device])
        hvd.synchronize(self.number)


class HorovodRing(Ring):
    name = "horovod"

    def __init__(self, placement: Placement, leaders: Sequence[int] = ()) -> None:
        rank_info = placement.rank_info
        store = placement.rendezvous
        self.rank = rank_info.rank
        self.size = rank_info.size
        settings = {
            "RANK": rank_info.rank,
            "SIZE": rank_info.size,
            "LOCAL_RANK": rank_info.local_rank,
            "LOCAL_SIZE": rank_info.local_size,
            "CROSS_RANK": rank_info.cross_rank,
            "CROSS_SIZE": rank_info.cross_size,
            "HOSTNAME": rank_info.host,
            "CONTROLLER": "gloo",
            "CPU_OPERATIONS": "gloo",
            "GLOO_IFACE": placement.interface,
            # Horovod appends ":PORT/..." to the address, which lets the secret ride in the path.
            "GLOO_RENDEZVOUS_ADDR": f"{store.host}:{store.port}/{store.secret}/horovod",
            "GLOO_RENDEZVOUS_PORT": 0,
        }
        os.environ.update({f"HOROVOD_{name}": str(value) for name, value in settings.items()})
        # Gloo reads the file again for each process set, so it stays open.
        self._certificate_file = placement.certificate.as_file()
        os.environ[HOROVOD_PEM_FILE] = path_of(self._certificate_file)
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(EXCHANGE_SECONDS))
        if not placement.cuda:
            # The background thread negotiates every cycle, on the same cores that compute. With one
            # leader, the ring carries nothing.
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "100" if len(leaders) == 1 else "5")
        self._leaders = hvd.ProcessSet(list(leaders)) if len(leaders) > 1 else None
        hvd.init(process_sets=[self._leaders] if self._leaders is not None else [])

    def start_sum(self, tensor: Tensor, name: str) -> Pending:
        if self.size == 1:
            return Done()
        return _Handle(hvd.allreduce_async_(tensor, name=name, op=hvd.Sum), tensor.device.type)

    def start_leaders_sum(self, tensor: Tensor, name: str) -> Pending:
        return _Handle(hvd.allreduce_async_(tensor, name=name, op=hvd.Sum, process_set=self._leaders), "cpu")

    def start_broadcast(self, tensor: Tensor, name: str, root: int) -> Pending:
        if self.size == 1:
            return Done()
        return _Handle(hvd.broadcast_async_(tensor, root_rank=root, name=name), tensor.device.type)

    def close(self) -> None:
        hvd.shutdown()
