"""Sums and broadcasts among the workers of one host, through shared memory.

The memory is an anonymous file, handed over an abstract Unix socket. Neither has a name in any folder, so the
size of /dev/shm does not matter, and a killed worker leaves nothing behind. The sockets also carry the barriers,
so the loss of a peer is an error at once.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import secrets
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.engine.comm.collective import Background, Collective, Done, Pending, Ring
from sparkdl_sync.engine.comm.placement import Placement

# A tensor that is not in shared memory passes through it in pieces of this size.
STAGE_BYTES = 4 * 2**20
# Small enough to be added up and copied on while it is in the core's own cache.
_CHUNK_BYTES = 2**19
# A core that has slept is slow to start again. Across hosts, waits are beside the backward pass, which needs the core.
_SPIN_SECONDS = 0.01


class Neighbours:
    """The workers of one host. All make the same calls in the same order, and each does one part of a tensor."""

    def __init__(self, rank: int, links: list[socket.socket], spin_seconds: float) -> None:
        self.rank = rank
        self.size = len(links) + 1
        self._links = links
        self._spin_seconds = spin_seconds
        self._blocks: list[Tensor] = []  # bytes, with a row for each worker
        self._stage = self.zeros(STAGE_BYTES, torch.uint8)

    def zeros(self, length: int, dtype: torch.dtype) -> Tensor:
        """Make a tensor that the others can reach, so that summing any span of it copies nothing in or out."""
        row = ceil_div(length * dtype.itemsize, mmap.PAGESIZE) * mmap.PAGESIZE
        memory = _shared_memory(self.rank, self._links, row * self.size)
        self._blocks.append(torch.frombuffer(memory, dtype=torch.uint8).view(self.size, row))
        return self._blocks[-1][self.rank].view(dtype)[:length]

    def common(self, length: int) -> Tensor:
        """Make one tensor of float32 that all the workers have."""
        return torch.frombuffer(_shared_memory(self.rank, self._links, 4 * length), dtype=torch.float32)

    def sum(self, tensor: Tensor, root: int | None = None) -> None:
        """Sum a tensor over the host. The result is left with the `root` alone, or else with all the workers."""
        for rows in self._own_chunks(tensor, is_wanted=root in (None, self.rank)):
            total, *others = (rows[((root or 0) + ahead) % self.size] for ahead in range(self.size))
            for other in others:
                total += other
            for other in others if root is None else ():
                other[:] = total

    def share(self, tensor: Tensor, root: int = 0) -> None:
        """Overwrite a tensor with one worker's."""
        if self._rows(tensor) is not None:
            for rows in self._own_chunks(tensor, is_wanted=True):
                for back in range(1, self.size):
                    rows[root - back] = rows[root]
            return
        stage = self._blocks[0].view(-1).numpy()
        for piece in tensor.view(-1).view(torch.uint8).split(len(stage)):
            # Another worker may still be copying an earlier result out.
            self.barrier()
            if self.rank == root:
                stage[: len(piece)] = piece.numpy()
            self.barrier()
            if self.rank != root:
                piece.numpy()[:] = stage[: len(piece)]
        self.barrier()

    def _own_chunks(self, tensor: Tensor, *, is_wanted: bool) -> Iterator[NDArray[Any]]:
        """This worker's part, with a row for each worker's copy. Nobody else touches it meanwhile."""
        tensor = tensor.view(-1)
        if (rows := self._rows(tensor)) is None:
            stage = self._stage.view(tensor.dtype)
            for piece in tensor.split(len(stage)) if len(tensor) else ():
                yield from self._own_chunks(stage[: len(piece)].copy_(piece), is_wanted=is_wanted)
                if is_wanted:
                    piece.copy_(stage[: len(piece)])
            return
        # numpy's calls cost less than torch's, and never start threads.
        part = rows.tensor_split(self.size, 1)[self.rank].numpy()
        width = _CHUNK_BYTES // tensor.itemsize
        self.barrier()
        for start in range(0, part.shape[1], width):
            yield part[:, start : start + width]
        self.barrier()

    def _rows(self, tensor: Tensor) -> Tensor | None:
        for block in self._blocks:
            if 0 <= (start := tensor.data_ptr() - block[self.rank].data_ptr()) < block.shape[1]:
                return block[:, start : start + tensor.nbytes].view(tensor.dtype)
        return None

    def close(self) -> None:
        """Close the links to the other workers."""
        for link in self._links:
            link.close()

    def barrier(self) -> None:
        """Wait until all the workers have come here."""
        with contextlib.suppress(ConnectionError):
            for link in self._links:
                link.send(b".")
            deadline = time.monotonic() + self._spin_seconds
            if all(_receive(link, deadline) for link in self._links):
                return
        raise ConnectionError("Connection closed by peer: another worker on this host has ended.")


def _receive(link: socket.socket, sleep_at: float) -> bytes:
    while time.monotonic() < sleep_at:
        with contextlib.suppress(BlockingIOError):
            return link.recv(1, socket.MSG_DONTWAIT)
        os.sched_yield()
    return link.recv(1)


def meet(placement: Placement) -> Neighbours | None:
    """Link this host's workers. The whole gang gets None if any two cannot meet, as in containers' own networks."""
    rank_info = placement.rank_info
    store = placement.rendezvous
    first = rank_info.rank - rank_info.local_rank
    with socket.socket(socket.AF_UNIX) as listener:
        name = f"\0sparkdl-sync-{secrets.token_hex(16)}".encode()
        with contextlib.suppress(OSError):  # The others then fail to connect.
            listener.bind(name)
            listener.listen(socket.SOMAXCONN)
        store.put(f"neighbours/{rank_info.rank}", name)
        called = [_call(store.get(f"neighbours/{rank}"), store.secret) for rank in range(first, rank_info.rank)]
        if sys.platform != "linux" or None in called:
            store.put("neighbours/failed", b"yes")
        # The last worker to get here knows whether any has failed.
        if store.add("neighbours/tried", 1) == rank_info.size:
            store.put("neighbours/all met", b"no" if store.peek("neighbours/failed") else b"yes")
        if store.get("neighbours/all met") == b"no":
            return None
        links = [link for link in called if link]
        while len(links) < rank_info.local_size - 1:
            link, _ = listener.accept()
            if _is_ours(link) and link.recv(len(store.secret), socket.MSG_WAITALL) == store.secret.encode():
                links.append(link)
    return Neighbours(rank_info.local_rank, links, _SPIN_SECONDS if len(rank_info.leaders) == 1 else 0)


def _call(name: bytes, secret: str) -> socket.socket | None:
    link = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        link.connect(name)
        if _is_ours(link):
            link.sendall(secret.encode())
            return link
    link.close()
    return None


def _is_ours(link: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def _shared_memory(rank: int, links: list[socket.socket], size: int) -> mmap.mmap:
    if rank == 0:
        descriptor = os.memfd_create("sparkdl-sync")
        os.ftruncate(descriptor, size)
        for link in links:
            socket.send_fds(link, [b"."], [descriptor])
    elif not (received := socket.recv_fds(links[0], 1, 1)[1]):
        raise ConnectionError("Connection closed by peer: the first worker on this host has ended.")
    else:
        descriptor = received[0]
    try:
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)


class ThreePhase(Collective):
    """Sums within each host, then over a ring of the hosts' first workers, and shares the result back."""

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
            self.neighbours.sum(self._put_off.popleft())

    def start_sum_for(self, tensor: Tensor, name: str, root: int) -> Pending:
        if self.neighbours.size < self.size:
            return self.start_sum(tensor, name)
        self.neighbours.sum(tensor, root)
        return Done()

    def start_broadcast(self, tensor: Tensor, name: str, root: int) -> Pending:
        if self.neighbours.size < self.size:
            return self._ring.start_broadcast(tensor, name, root)
        self.neighbours.share(tensor, root)
        return Done()

    def close(self) -> None:
        self._ring.close()
        self.neighbours.close()

    def _across_hosts(self, tensor: Tensor, name: str) -> None:
        neighbours = self.neighbours
        if neighbours.size > 1:
            neighbours.sum(tensor, root=0)
        if neighbours.rank == 0:
            self._ring.start_leaders_sum(tensor, name).wait()
        if neighbours.size > 1:
            neighbours.share(tensor)
