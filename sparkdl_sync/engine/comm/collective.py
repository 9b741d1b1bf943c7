"""The operations that training needs from a back end, and ways to wait for them."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from sparkdl_sync.arithmetic import ceil_div


class Pending(Protocol):
    def wait(self) -> object: ...


class Collective(Protocol):
    name: str
    rank: int
    size: int

    def zeros(self, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Make a tensor in the memory from which sums are quickest. Every worker asks for the same."""
        return torch.zeros(length, dtype=dtype, device=device)

    def start_sum(self, tensor: Tensor, name: str) -> Pending:
        """Begin to sum a tensor over the workers, in place. Every worker starts sums in the same order."""

    def start_sum_for(self, tensor: Tensor, name: str, root: int) -> Pending:
        """Begin a sum that only one worker needs. The others' tensors may be spoilt."""
        return self.start_sum(tensor, name)

    def start_broadcast(self, tensor: Tensor, name: str, root: int) -> Pending:
        """Begin to overwrite a tensor with one worker's."""

    def broadcast(self, tensor: Tensor, name: str) -> None:
        """Overwrite a tensor with rank 0's."""
        self.start_broadcast(tensor, name, 0).wait()

    def close(self) -> None: ...


class Ring(Collective, Protocol):
    """A back end. It is made with the ranks of the `leaders`, or none if all workers sum over it."""

    def start_leaders_sum(self, tensor: Tensor, name: str) -> Pending:
        """Begin to sum a tensor over the first workers of the hosts, who alone call this."""


class Done:
    def wait(self) -> None:
        """Nothing is in flight."""


class Alone(Collective):
    """One process with no peers."""

    name = "none"
    rank = 0
    size = 1

    def start_sum(self, tensor: Tensor, name: str) -> Pending:
        return Done()

    def start_broadcast(self, tensor: Tensor, name: str, root: int) -> Pending:
        return Done()

    def close(self) -> None:
        """Nothing was opened."""


def sum_together(tensors: list[Tensor], collective: Collective, name: str) -> None:
    """Sum several tensors over the workers, in place and in one exchange."""
    if tensors := [tensor for tensor in tensors if tensor.numel()]:
        packed = torch.cat([tensor.reshape(-1) for tensor in tensors])
        collective.start_sum(packed, name).wait()
        for tensor, total in zip(tensors, packed.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))


def gathered(collective: Collective, content: bytes, device: torch.device, name: str) -> list[bytes]:
    """Give every worker's bytes, by rank. Each fills in its own, so a sum gathers."""
    if collective.size == 1:
        return [content]
    sizes = torch.zeros(collective.size, dtype=torch.int64, device=device)
    sizes[collective.rank] = len(content)
    collective.start_sum(sizes, f"sizes of {name}").wait()
    words = [ceil_div(size, 4) for size in sizes.tolist()]  # Horovod sums no bytes.
    joined = torch.zeros(sum(words), dtype=torch.int32, device=device)
    pieces = [piece.view(torch.uint8)[:size] for piece, size in zip(joined.split(words), sizes.tolist(), strict=True)]
    pieces[collective.rank].copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))
    collective.start_sum(joined, name).wait()
    return [piece.cpu().numpy().tobytes() for piece in pieces]


@dataclass(frozen=True)
class _Running:
    future: Future[None]
    stream: torch.cuda.Stream | None

    def wait(self) -> None:
        self.future.result()
        if self.stream is not None:
            torch.cuda.current_stream().wait_stream(self.stream)


class Background:
    """Runs exchanges of several stages beside the backward pass, in the order that they were started.

    It has one thread, and on a GPU a stream of its own.
    """

    def __init__(self, *, cuda: bool = False) -> None:
        self._thread = ThreadPoolExecutor(1, "exchange")
        self._stream = torch.cuda.Stream() if cuda else None

    def start(self, work: Callable[[], None]) -> Pending:
        """Start some work after what the current stream has queued."""
        stream = self._stream
        if stream is None:
            return _Running(self._thread.submit(work), None)
        ready = torch.cuda.current_stream().record_event()

        def on_stream() -> None:
            stream.wait_event(ready)
            with torch.cuda.stream(stream):
                work()

        return _Running(self._thread.submit(on_stream), stream)
