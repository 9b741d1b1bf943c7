"""Local SGD: each worker steps alone, and every few steps they average (Stich, arXiv 1805.09767).

The optimizer's state is averaged too, so that a checkpoint taken then is whole.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.comm.collective import Alone, sum_together
from sparkdl_sync.engine.journal import Outcome
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.step import Stepper
from sparkdl_sync.engine.task import Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.schedule.steps import Step


class LocalStepper:
    """Stands in for a Stepper. Its state is gathered only when the workers have just averaged.

    `sharing` is the number of workers that update the same weights as this one.
    """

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
