"""Hogwild: a host's workers update the same weights, with no lock and no waiting (Niu et al., arXiv 1106.5730).

Each has its own optimizer state. They meet every `local_steps` steps, and then the hosts average their weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.comm.buckets import aligned
from sparkdl_sync.engine.comm.three_phase import ThreePhase
from sparkdl_sync.engine.journal import Outcome
from sparkdl_sync.engine.local_sgd import LocalStepper
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.task import Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.schedule.steps import Step


class HogwildStepper(LocalStepper):
    """A worker that has no neighbours to share memory with counts as a host by itself."""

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
