"""Runs exchanges of several stages beside the backward pass, in the order that they were started."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from sparkdl_sync.engine.comm.collective import Pending


@dataclass(frozen=True)
class _Running:
    future: Future[None]
    stream: torch.cuda.Stream | None

    def wait(self) -> None:
        self.future.result()
        if self.stream is not None:
            torch.cuda.current_stream().wait_stream(self.stream)


class Background:
    """One thread, and on a GPU a stream of its own."""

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
