"""The forward and backward pass of one micro-batch, which adds to the sums of its step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from sparkdl_sync.engine.autograd_graph import reached_once
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.buffers import RunningBuffers
from sparkdl_sync.engine.comm.buckets import GradientBuckets, OnComplete, norm_of
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.task import Task
from sparkdl_sync.torch_private import norms

_SCALAR_SUMS = 5
# Gradients are held until they take this much memory, and are then measured in one operation.
_HELD_BYTES = 32 * 2**20


class Sums(NamedTuple):
    """Views of all that a step adds up over its micro-batches and its workers."""

    gradients: Tensor
    loss: Tensor
    gather_requests: Tensor
    squared_norms: Tensor  # of the micro-batches' gradients
    # Where the loss weighs its rows, these two are counted, as parts of the nominal batch.
    rows: Tensor
    weight: Tensor
    logged: Tensor  # as in a Loss, but as parts of the nominal batch
    buffer_changes: Tensor


def extra_sizes(task: Task, buffers: RunningBuffers) -> list[int]:
    """Give the lengths of what passes add beside the gradients: the scalars, the logged values and the buffers."""
    return [_SCALAR_SUMS, 2 * len(task.step.logged), buffers.size]


class EagerPass:
    """Runs a micro-batch from Python. `gain` multiplies the gradients and the changes to running statistics."""

    def __init__(
        self,
        task: Task,
        state: TrainState,
        processor: Processor,
        buckets: GradientBuckets,
        extras: Tensor,
        buffers: RunningBuffers,
        gain: float,
    ) -> None:
        self._task = task
        self._state = state
        self._processor = processor
        self._buckets = buckets
        self._buffers = buffers
        self._gain = gain
        scalars, logged, buffer_changes = extras.split(extra_sizes(task, buffers))
        self.sums = Sums._make([buckets.gradients, *scalars, logged.view(-1, 2), buffer_changes])

    def run(self, batch: Batch, batch_size: int, on_complete: OnComplete | None, *, measure_noise: bool) -> None:
        """Add one staged micro-batch to the sums of a step of `batch_size` samples."""
        model = self._state.model
        rows = batch.size
        with self._processor.autocast():
            total, weight, logged = self._task.loss(model, batch)
        # Dividing by the nominal size makes a short last step weigh less, never more.
        loss = total / (batch_size / self._gain)
        self.sums.loss.add_(loss.detach())
        if logged is not None:
            self.sums.logged.add_(logged / batch_size)
        if self._task.step.weighs_rows:
            self.sums.rows.add_(rows / batch_size)
            self.sums.weight.add_((rows if weight is None else weight) / batch_size)
        scaled = self._state.scaler.scale(loss)
        measured = model.parameters() if measure_noise else ()
        with _adding_squares(scaled, measured, self.sums.squared_norms, self._state.shards.lent):
            self._buckets.backward(scaled, on_complete)
        # The backward pass may need the buffers as the forward pass left them.
        if self._buffers.size:
            self._buffers.add_change(self.sums.buffer_changes, self._gain * rows / batch_size)
            self._buffers.rewind()

    def discard(self) -> None:
        """Undo all that passes have done since the step began."""
        self._buckets.zero()
        self._buffers.rewind()


@contextlib.contextmanager
def _adding_squares(
    loss: Tensor, parameters: Iterable[nn.Parameter], total: Tensor, lent: Container[Tensor]
) -> Iterator[None]:
    """Add to `total` the squared norm of the gradient of a loss, whose backward pass runs within the block.

    There is no room to add up the parts of a `lent` parameter's gradient, so each part counts by itself.
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    come_whole = reached_once(loss) if trained else set()
    unfinished: dict[nn.Parameter, Tensor] = {}  # the sums so far of gradients that may come in parts
    held: list[Tensor] = []
    held_bytes = 0
    measured: list[Tensor] = []

    def arrive(parameter: nn.Parameter, gradient: Tensor | None) -> None:
        if gradient is None:  # An autograd function may give none.
            return
        if parameter in lent:
            measured.append(norms([gradient]))  # It is about to be changed on its way to its owner.
        elif parameter in come_whole:
            hold(gradient)
        elif (earlier := unfinished.get(parameter)) is None:
            unfinished[parameter] = gradient
        else:
            # torch adds a sparse tensor to a dense one, and not the other way round.
            unfinished[parameter] = gradient + earlier if earlier.is_sparse else earlier + gradient

    def hold(gradient: Tensor) -> None:
        nonlocal held_bytes
        held.append(gradient.coalesce().values() if gradient.is_sparse else gradient)
        held_bytes += held[-1].nbytes
        if held_bytes >= _HELD_BYTES:
            add_held()

    def add_held() -> None:
        nonlocal held_bytes
        if held:
            measured.append(norms(held))
        held.clear()
        held_bytes = 0

    with contextlib.ExitStack() as hooks:
        for parameter in trained:
            hooks.enter_context(parameter.register_hook(functools.partial(arrive, parameter)))
        yield
    for gradient in unfinished.values():
        hold(gradient)
    add_held()
    if measured:
        total.add_(norm_of(measured).square())
