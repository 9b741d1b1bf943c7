"""Keeps gradients in flat buckets, and sums each over the workers as soon as it is complete."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from collections.abc import Set as AbstractSet

import torch
from torch import Tensor, nn

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.engine.autograd_graph import reached_once
from sparkdl_sync.engine.comm import exact as exact_sums
from sparkdl_sync.engine.comm.collective import Background, Collective, Pending
from sparkdl_sync.engine.comm.compression import Bucket, Compressor
from sparkdl_sync.engine.deferred import in_memory_order
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.torch_private import norms

_ALIGNMENT = 16
# A CPU copies a tensor to compute with it in float64, so that is done in pieces of this length.
_PIECE = 2**18
# It is told, during a backward pass, that the first so many buckets have all their gradients.
OnComplete = Callable[[int], None]


def aligned(length: int) -> int:
    """Round a number of elements up, so that whatever follows them in a flat tensor suits vectorised kernels."""
    return ceil_div(length, _ALIGNMENT) * _ALIGNMENT


def in_pieces(gradient: Tensor, device: torch.device | None = None) -> list[Tensor]:
    """Cut a gradient as suits a device, which by default is its own."""
    flat = in_memory_order(gradient)
    return list(flat.split(_PIECE)) if (device or flat.device).type == "cpu" else [flat]


def piece_norms(pieces: list[Tensor]) -> Tensor:
    """In float64, workers with other numbers of threads get norms that round to the same float32."""
    return norms(pieces, torch.float64)


def norm_of(norms_of_parts: list[Tensor]) -> Tensor:
    """Give the norm of a whole. Sorting makes it independent of who measured which part, and when."""
    whole: Tensor = torch.linalg.vector_norm(torch.cat(norms_of_parts).sort().values)
    return whole


class GradientBuckets:
    """Each parameter's `.grad` is a view of one flat tensor, in which micro-batches accumulate.

    `extras` is further room in the last bucket. What is added to it with a micro-batch is summed
    like a gradient, at no cost of another exchange. With `track_use`, a parameter that no worker used in
    a step has no `.grad` after it, as in plain torch, so that neither decay nor momentum moves it.
    The parameters in `apart` are summed elsewhere.
    """

    def __init__(
        self,
        parameters: Iterable[tuple[str, nn.Parameter]],
        collective: Collective,
        *,
        extras: int,
        exact: bool,
        track_use: bool = False,
        bucket_bytes: float = math.inf,
        compressor: Compressor | None = None,
        apart: AbstractSet[Tensor] = frozenset(),
    ) -> None:
        self._collective = collective
        self._compressor = compressor
        self._units = compressor.units if compressor else exact_sums.UNITS
        # Gradients become ready in about the reverse of the order in which layers were made.
        trained = {name: parameter for name, parameter in reversed(list(parameters)) if parameter.requires_grad}
        device = next(iter(trained.values())).device
        trained = {name: parameter for name, parameter in trained.items() if parameter not in apart}
        places = []  # each parameter's bucket and offset
        edges = [0]  # where each bucket starts
        end = 0
        for parameter in trained.values():
            if (end - edges[-1]) * 4 >= bucket_bytes:
                edges.append(end)
            places.append((len(edges) - 1, end))
            end += aligned(parameter.numel())
        use_counts = len(trained) if track_use else 0
        total = end + extras + use_counts
        sums = collective.zeros(total, torch.float64 if exact else torch.float32, device)
        self._flat = torch.zeros(total, device=device) if exact else sums
        self._exact = sums if exact else None
        self._spans = list(map(slice, edges, [*edges[1:], total]))
        self.gradients = self._flat[:end]
        self.extras = self._flat[end : end + extras]
        self._uses = self._flat[end + extras :]
        self._buckets = [
            Bucket(f"bucket.{number}", sums[span], {}, sums[end : span.stop]) for number, span in enumerate(self._spans)
        ]
        self.pieces: list[Tensor] = []  # of each parameter's gradient
        self._arrived_in_pass: set[int] = set()
        for number, ((name, parameter), (bucket, offset)) in enumerate(zip(trained.items(), places, strict=True)):
            parameter.grad = self._flat[offset:].as_strided(parameter.shape, parameter.stride())
            parameter.register_post_accumulate_grad_hook(functools.partial(self._arrived, name, bucket, number))
            if exact and track_use:
                parameter.register_hook(functools.partial(self._arriving, number, offset, parameter.numel()))
            self.pieces += in_pieces(parameter.grad)
            rows = max(1, len(parameter)) if parameter.ndim else 1
            self._buckets[bucket].matrices[name] = sums[offset : offset + parameter.numel()].view(rows, -1)
        self._views = [(parameter, parameter.grad) for parameter in trained.values()] if track_use else []
        self._background = Background(cuda=self._flat.is_cuda)
        self._used: set[int] = set()
        self._on_complete: OnComplete | None = None
        self._awaited: list[int] = []  # how many gradients each bucket still lacks
        self._expected: set[Tensor] = set()  # the parameters whose one gradient is yet to come
        self._complete = 0
        self._started: list[Pending] = []

    def zero(self) -> None:
        """Clear the sums for a new step."""
        self._flat.zero_()
        self._used.clear()
        for parameter, view in self._views:
            parameter.grad = view
        if self._exact is not None:
            self._exact.zero_()

    def backward(self, loss: Tensor, on_complete: OnComplete | None = None) -> None:
        """Add one micro-batch's gradients. The last bucket never counts as complete, because it holds `extras`."""
        self._on_complete = on_complete if len(self._buckets) > 1 else None
        self._expected = reached_once(loss) if self._on_complete else set()
        self._arrived_in_pass.clear()
        self._awaited = [len(bucket.matrices) for bucket in self._buckets]
        try:
            # The hooks then run in this thread, which alone may end a CUDA graph's capture.
            with torch.autograd.set_multithreading_enabled(False):
                if loss.requires_grad:
                    loss.backward()
        finally:
            self._on_complete = None
            self._complete = 0

    def send(self, count: int) -> None:
        """Start the sums of the first `count` buckets. This is the `on_complete` of a worker's last micro-batch."""
        while len(self._started) < count:
            self._start_next()

    def make_room(self) -> None:
        """Round an exact run's gradients and set them aside. Call this between two micro-batches."""
        self._fold(slice(None))

    def reduce(self) -> None:
        """Leave the sums over all workers in every `.grad` and in `extras`."""
        self.send(len(self._spans))
        for pending in self._started:
            pending.wait()
        self._started.clear()
        if self._exact is not None:
            self._flat.copy_(exact_sums.from_units_(self._exact, self._units))
        # Reading the counts makes a GPU wait, so it is left out where this worker used every parameter itself.
        if len(self._used) < len(self._views):
            for (parameter, _), uses in zip(self._views, self._uses.tolist(), strict=True):
                if not uses:
                    parameter.grad = None

    def _arriving(self, number: int, offset: int, length: int, gradient: Tensor) -> None:
        """A reentrant checkpoint gives a gradient in parts. Each is rounded by itself, as on its way to an owner."""
        if number in self._arrived_in_pass:
            self._fold(slice(offset, offset + length))

    def _arrived(self, name: str, bucket: int, number: int, parameter: Tensor) -> None:
        if bucket < self._complete:
            raise SparkdlError(
                f"A gradient for {name} came after its sum over the workers had begun, probably from a hook that calls "
                "backward(). Set exchange.bucket_mb above the model's size, so that no sum begins early."
            )
        self._used.add(number)
        self._arrived_in_pass.add(number)
        if parameter not in self._expected:
            # It comes from a pass within the pass, so no count of gradients says when a bucket is complete.
            self._on_complete = None
        if self._on_complete is None:
            return
        self._expected.remove(parameter)
        self._awaited[bucket] -= 1
        before = self._complete
        while self._complete < len(self._spans) - 1 and self._awaited[self._complete] == 0:
            self._complete += 1
        if self._complete > before:
            self._on_complete(self._complete)

    def _start_next(self) -> None:
        number = len(self._started)
        bucket = self._buckets[number]
        if self._views and number == len(self._spans) - 1:
            self._uses[slice(None) if len(self._used) == len(self._views) else sorted(self._used)] = 1
        self._fold(self._spans[number])
        if self._compressor is None:
            self._started.append(self._collective.start_sum(bucket.whole, bucket.name))
        else:
            self._started.append(self._background.start(functools.partial(self._compressor.sum, bucket)))

    def _fold(self, span: slice) -> None:
        if self._exact is not None:
            for total, part in zip(in_pieces(self._exact[span]), in_pieces(self._flat[span]), strict=True):
                total.add_(exact_sums.to_units_(part, self._units))
            self._flat[span].zero_()
