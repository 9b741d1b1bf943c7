"""Captures a backward pass as CUDA graphs, cut wherever a bucket of gradients becomes complete.

Hooks do not run in a replay. The cuts let each bucket's allreduce start during the pass all the same.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch

from sparkdl_sync import torch_private
from sparkdl_sync.engine.comm.buckets import OnComplete


class SegmentedGraph:
    """The segments share their memory, which is safe because they are always replayed in the order of capture."""

    def __init__(self, work: Callable[[OnComplete], None]) -> None:
        """Capture `work` on the current stream, which must not be the default one. Its kernels do not run."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._pool = torch.cuda.graph_pool_handle()
        self._segments: list[torch.cuda.CUDAGraph] = []
        self._complete_after: list[int] = []
        self._begin()
        try:
            with _waits_refused():
                work(self._cut)
        except Exception:
            self._abandon()
            raise
        self._end()

    def replay(self, on_complete: OnComplete | None) -> None:
        """Run the segments in turn, and say after each how many buckets are complete."""
        for segment, complete in zip(self._segments[:-1], self._complete_after, strict=True):
            segment.replay()
            if on_complete:
                on_complete(complete)
        self._segments[-1].replay()

    def _cut(self, complete: int) -> None:
        self._end()
        self._complete_after.append(complete)
        self._begin()

    def _begin(self) -> None:
        self._segments.append(torch.cuda.CUDAGraph())
        # Other threads go on using CUDA: the loader's pin memory, and NCCL's query events.
        self._segments[-1].capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        try:
            self._segments[-1].capture_end()
        except RuntimeError:
            _forget_capture(self._pool)
            raise

    def _abandon(self) -> None:
        if torch.cuda.is_current_stream_capturing():
            with contextlib.suppress(RuntimeError):  # The first error is the cause.
                self._end()


@contextlib.contextmanager
def _waits_refused() -> Iterator[None]:
    """Have torch raise before it waits for the GPU. CUDA's own refusal would be harder to recover from."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _forget_capture(pool: tuple[int, int]) -> None:
    """Where CUDA refuses to end a capture, torch 2.11's generator and allocator go on as if it were under way."""
    generator = torch.cuda.default_generators[0]
    generator.graphsafe_set_state(generator.clone_state())
    torch_private.stop_allocating_to(pool)
