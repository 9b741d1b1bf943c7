"""Replays full micro-batches from a CUDA graph, once a replay has been seen to agree with eager execution.

At 32 samples, launching a pass's kernels from Python takes longer than the GPU takes to run them.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sparkdl_sync import torch_private
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.comm.buckets import OnComplete
from sparkdl_sync.engine.micro_batch import EagerPass, Sums
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.errors import SparkdlError, first_line

# In these, cuDNN chooses its kernels and the compiler does its work. Neither may happen during a capture.
_WARM_UP_PASSES = 3
# Of a sum's norm. Kernels that add atomically differ from run to run by the rounding of their type.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}
_CAPTURE_SEED = 1
_CHECK_SEED = 2


class Replayer:
    """A replay runs the kernels of an eager pass, so it does not matter which workers have a graph."""

    def __init__(self, eager: EagerPass, config: RunConfig, worker: Worker) -> None:
        self._eager = eager
        self._processor = worker.processor
        self._say = worker.notify
        self._micro_batch = config.micro_batch
        self._tolerance = 0 if config.exact else _TOLERANCE[worker.processor.precision]
        # The norms cost a GPU next to nothing, so one graph serves the steps that need them and those that do not.
        self._measure_noise = config.noise_interval > 0
        self._graph: SegmentedGraph | None = None
        self._inputs: list[Tensor] = []  # those that the graph reads
        self._batch_size = 0
        self._has_failed = False

    def prepare(self, batch: Batch, batch_size: int) -> None:
        """Capture, unless there is a graph for this size of step. Call it before a step has added anything."""
        if self._has_failed or batch_size == self._batch_size or batch.size != self._micro_batch:
            return
        self._graph = None
        self._batch_size = batch_size
        fixed = batch.map(Tensor.clone)
        self._inputs = fixed.tensors()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_PASSES):
                self._run_eagerly(fixed, None)
        try:
            self._capture(fixed, stream)
            self._check(batch)
        except Exception as error:  # Whatever a model does that cannot be captured, it can still be trained.
            self._give_up(error)
        torch.cuda.current_stream().wait_stream(stream)
        torch.cuda.empty_cache()
        self._eager.discard()

    def suits(self, batch: Batch, batch_size: int) -> bool:
        """Tell whether the graph can run this micro-batch."""
        return self._graph is not None and batch_size == self._batch_size and batch.size == self._micro_batch

    def run(self, batch: Batch, on_complete: OnComplete | None) -> None:
        """Add a micro-batch to the step's sums, as an eager pass would."""
        assert self._graph is not None
        for fixed, given in zip(self._inputs, batch.tensors(), strict=True):
            fixed.copy_(given)
        self._graph.replay(on_complete)

    def _capture(self, fixed: Batch, stream: torch.cuda.Stream) -> None:
        """Capture with other inputs and another seed than the check's, which then shows if either was baked in."""
        self._processor.seed(_CAPTURE_SEED)
        with torch.cuda.stream(stream):
            for tensor in self._inputs:
                tensor.zero_()
            self._graph = SegmentedGraph(functools.partial(self._run_eagerly, fixed))

    def _check(self, batch: Batch) -> None:
        """The eager pass also shows that an epoch's short last micro-batch has room beside the graph."""
        self._start_trial()
        self.run(batch, None)
        replayed = [total.clone() for total in self._eager.sums]
        self._start_trial()
        self._run_eagerly(batch, None)
        for name, ours, expected in zip(Sums._fields, replayed, self._eager.sums, strict=True):
            if not _agree(ours, expected, self._tolerance):
                raise SparkdlError(f"a replay and an eager pass disagree on the {name.replace('_', ' ')}")

    def _start_trial(self) -> None:
        self._eager.discard()
        self._processor.seed(_CHECK_SEED)

    def _run_eagerly(self, batch: Batch, on_complete: OnComplete | None) -> None:
        self._eager.run(batch, self._batch_size, on_complete, measure_noise=self._measure_noise)

    def _give_up(self, error: Exception) -> None:
        self._graph = None
        self._inputs = []
        self._has_failed = True
        reason = first_line(error).partition(". ")[0].rstrip(".")
        self._say(
            f"Training without a CUDA graph, which is slower and learns the same: {reason}. "
            "Set cuda_graph=false to skip the attempt."
        )


def _agree(replayed: Tensor, eager: Tensor, tolerance: float) -> bool:
    """With loss scaling, the first gradients may overflow. They must then do so in the same places."""
    is_finite = eager.isfinite()
    if not torch.equal(replayed.isfinite(), is_finite):
        return False
    difference = torch.linalg.vector_norm((replayed - eager).where(is_finite, 0), dtype=torch.float64)
    size = torch.linalg.vector_norm(eager.where(is_finite, 0), dtype=torch.float64)
    return bool(difference <= tolerance * size)


class SegmentedGraph:
    """A backward pass as CUDA graphs, cut wherever a bucket of gradients becomes complete.

    Hooks do not run in a replay. The cuts let each bucket's allreduce start during the pass all the same.
    The segments share their memory, which is safe because they are always replayed in the order of capture.
    """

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
