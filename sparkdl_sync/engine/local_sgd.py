"""Ways to train in which each worker steps alone, and every `local_steps` steps the workers average."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.comm.buckets import aligned
from sparkdl_sync.engine.comm.collective import Alone, sum_together
from sparkdl_sync.engine.comm.neighbours import ThreePhase
from sparkdl_sync.engine.journal import Outcome
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.step import Stepper
from sparkdl_sync.engine.task import Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.schedule.steps import Step


class LocalStepper:
    """Local SGD (Stich, arXiv 1805.09767). It stands in for a Stepper.

    Its state is gathered only when the workers have just averaged. The optimizer's state is averaged too, so that
    a checkpoint taken then is whole.
    `sharing` is the number of workers that update the same weights as this one.
    """

    paces: Sequence[float] = ()  # The shares stay even, because here they decide the result.

    def __init__(self, config: RunConfig, task: Task, state: TrainState, worker: Worker, sharing: int = 1) -> None:
        self._config = config
        self._state = state
        self._collective = worker.collective
        self._heartbeat = worker.heartbeat
        # With this gain, the mean of the workers' gradients is the whole step's, however uneven their shares are.
        self._alone = Stepper(
            config, task, state, replace(worker, collective=Alone()), worker.collective.size / sharing
        )
        self._is_static = task.is_static
        self._outcomes: list[Outcome] = []
        self.is_gathered = True
        self.gather_seconds = 0.0

    def take(
        self, step: Step, share: Sequence[int], batches: Iterator[Batch], rate: float, *, gather: bool = False
    ) -> list[Outcome]:
        """Take a step alone. Its outcome, and any request to `gather`, wait for the next averaging."""
        self._outcomes += self._alone.take(step, share, batches, rate)
        is_last = step.ends_epoch or step.number == self._config.max_steps
        self.is_gathered = is_last or step.number % self._config.local_steps == 0
        if not self.is_gathered:
            return []
        outcomes = self._outcomes
        self._outcomes = []
        started = time.monotonic()
        self._average([outcome.numbers for outcome in outcomes])
        self._heartbeat.add_exchange(time.monotonic() - started)
        return outcomes

    def finish(self) -> None:
        """End the training. Every worker has its own weights already."""

    def _average(self, losses: list[Tensor]) -> None:
        kept = self._state.optimizer.state
        trained = [parameter for parameter in self._state.model.parameters() if parameter.requires_grad]
        moments = [value for p in trained for value in kept.get(p, {}).values() if _is_moment(value, p)]
        self._average_with_buffers([*trained, *moments, *losses])

    @torch.no_grad()
    def _average_with_buffers(self, others: list[Tensor]) -> None:
        given = [*self._state.model.buffers(), *others]
        tensors = [tensor for tensor in given if tensor.dtype == torch.float32]
        self._heartbeat.reach_exchange()
        sum_together(tensors, self._collective, "average")
        for tensor in tensors:
            tensor.div_(self._collective.size)
        if not self._is_static:
            self._adopt_first_workers([tensor for tensor in given if tensor.dtype != torch.float32])

    def _adopt_first_workers(self, tensors: list[Tensor]) -> None:
        """Give every worker rank 0's values, which are those that a checkpoint holds."""
        for number, tensor in enumerate(tensors):
            values = tensor.contiguous()
            self._collective.broadcast(values.view(-1).view(torch.uint8), f"not averaged {number}")
            tensor.copy_(values)


def _is_moment(value: object, parameter: Tensor) -> bool:
    """Say whether a part of an optimizer's state follows from the gradients, unlike a count of steps."""
    return isinstance(value, Tensor) and (value.ndim > 0 or parameter.ndim == 0) and value.device == parameter.device


class HogwildStepper(LocalStepper):
    """Hogwild: a host's workers update the same weights, with no lock and no waiting (Niu et al., arXiv 1106.5730).

    Each has its own optimizer state. When they meet, the hosts average their weights.
    A worker that has no neighbours to share memory with counts as a host by itself.
    """

    def __init__(self, config: RunConfig, task: Task, state: TrainState, worker: Worker) -> None:
        collective = worker.collective
        self._neighbours = collective.neighbours if isinstance(collective, ThreePhase) else None
        self._sharing = self._neighbours.size if self._neighbours else 1
        self._trained = [parameter for parameter in state.model.parameters() if parameter.requires_grad]
        sizes = [aligned(parameter.numel()) for parameter in self._trained]
        self._weights = self._neighbours.common(sum(sizes)) if self._neighbours else torch.zeros(sum(sizes))
        # All the workers start alike, so all may write.
        for parameter, span in zip(self._trained, self._weights.split(sizes), strict=True):
            parameter.data = span.as_strided(parameter.shape, parameter.stride()).copy_(parameter.data)
        super().__init__(config, task, state, worker, self._sharing)

    def take(
        self, step: Step, share: Sequence[int], batches: Iterator[Batch], rate: float, *, gather: bool = False
    ) -> list[Outcome]:
        if self.is_gathered:
            self._wait_for_neighbours()  # One of them may still be copying the weights for a checkpoint.
        return super().take(step, share, batches, rate)

    def finish(self) -> None:
        """Give every worker its own copy of the weights."""
        for parameter in self._trained:
            parameter.data = parameter.data.clone()

    def _average(self, losses: list[Tensor]) -> None:
        for loss in losses:
            loss.mul_(self._sharing)  # The workers of a host each had a part of its gain.
        self._average_with_buffers(losses)
        if self._sharing == self._collective.size:
            return
        # No worker is updating now. A host counts by its workers, as its share of the rows does.
        total = self._weights.clone()
        self._collective.start_sum(total, "weights").wait()
        self._weights.copy_(total.div_(self._collective.size))

    def _wait_for_neighbours(self) -> None:
        self._heartbeat.reach_exchange()
        if self._neighbours:
            self._neighbours.barrier()
