"""The training loop of one worker."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import torch

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.engine.checkpointing import CheckpointWriter
from sparkdl_sync.engine.comm.collective import Collective
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.evaluation import Evaluator
from sparkdl_sync.engine.feed import Batches
from sparkdl_sync.engine.heartbeat import Heartbeat
from sparkdl_sync.engine.journal import Journal
from sparkdl_sync.engine.local_sgd import LocalStepper
from sparkdl_sync.engine.start import start_alike
from sparkdl_sync.engine.state import new_state
from sparkdl_sync.engine.step import Stepper
from sparkdl_sync.engine.task import Task
from sparkdl_sync.errors import RunStoppedError
from sparkdl_sync.runs.messages import (
    BatchGrown,
    Notice,
    Send,
    Validated,
    WriteRequest,
)
from sparkdl_sync.schedule import noise, order
from sparkdl_sync.schedule.rates import learning_rate
from sparkdl_sync.schedule.steps import Geometry, Step
from sparkdl_sync.tasks.export import export_model
from sparkdl_sync.tasks.images.review import review
from sparkdl_sync.worker.jobs import TrainingJob


class Trainer:
    def __init__(
        self,
        job: TrainingJob,
        task: Task,
        feeds: tuple[Batches, Batches],
        collective: Collective,
        processor: Processor,
        heartbeat: Heartbeat,
        emit: Send,
    ) -> None:
        config = job.config
        splits = job.manifest.splits
        self._job = job
        self._task = task
        self._collective = collective
        self._heartbeat = heartbeat
        self._leads = collective.rank == 0
        self._emit: Send = emit if self._leads else lambda _: None
        self._device = processor.device
        self._state = new_state(config, task, processor)

        def say(text: str) -> None:
            emit(Notice(text, once=True))

        heartbeat.reach_exchange()
        start_alike(self._state, job, task, collective, processor.device, say)
        self._geometry = Geometry.of(config, splits["train"].rows).grown(self._state.growth)
        self._total = self._geometry.total_steps(config.epochs, config.max_steps)
        self._stepper = (LocalStepper if config.local_steps > 1 else Stepper)(
            config, task, self._state, collective, processor, heartbeat, say
        )
        self._feed, held_out = feeds
        self._evaluator = Evaluator(task, held_out, config.micro_batch, collective, processor, emit)
        self._journal = Journal(self._state, self._geometry.samples, config.micro_batch, self._emit)
        self._writer = CheckpointWriter(job.run.checkpoints, config.checkpoint, heartbeat, emit)

    def run(self) -> dict[str, float]:
        """Train to the end, export the model if it meets the requirements, and give its metrics."""
        config = self._job.config
        state = self._state
        collective = self._collective
        self._close_step(state.samples_seen % self._geometry.samples == 0)
        with contextlib.closing(self._feed.batches(self._order(state.samples_seen))) as batches, self._writer:
            while state.step < self._total:
                step = self._geometry.step(state.step + 1)
                rate = learning_rate(config, step.samples_before / self._geometry.samples, step.batch_size)
                share = self._geometry.share(step.micro_batches, collective.rank, collective.size)
                self._journal.add(self._stepper.take(step, share, batches, rate, settle=self._wants_checkpoint(step)))
                if config.growth.enabled and step.number % noise.DECIDE_EVERY == 0:
                    self._grow(step)
                if self._stepper.is_settled:
                    self._close_step(step.ends_epoch)
                    if self._heartbeat.pause_wanted and step.number < self._total:
                        self._pause()
        if self._evaluator.verdicts is None and "top1" in self._task.metrics:
            self._evaluator.measure(state.model, "val", self._heartbeat)
        if self._leads:
            with self._heartbeat.checkpointing():
                self._emit(WriteRequest())
                if self._evaluator.verdicts is not None:
                    self._job.run.review_file.write_json(review(self._job, self._evaluator.verdicts, state.step))
                if not config.require.unmet(state.metrics):
                    export_model(self._job.run.model, self._task, state)
        return state.metrics

    def _grow(self, step: Step) -> None:
        """Rank 0 decides, because another kind of processor may round the noise to the other side."""
        config = self._job.config
        state = self._state
        self._journal.flush()
        size = noise.next_batch(step.batch_size, state.noise, config.largest_batch, self._geometry.samples)
        decided = torch.tensor([size * self._leads], device=self._device)
        self._collective.start_sum(decided, "batch size").wait()
        if (size := int(decided)) != step.batch_size:
            state.growth.append((step.number, size))
            self._geometry = self._geometry.grown(state.growth)
            self._total = self._geometry.total_steps(config.epochs, config.max_steps)
            self._emit(BatchGrown(step=step.number, batch_size=size))

    def _wants_checkpoint(self, step: Step) -> bool:
        due = self._leads and (self._heartbeat.pause_wanted or self._writer.is_due(step.number))
        return due or step.ends_epoch or step.number == self._total

    def _close_step(self, ends_epoch: bool) -> None:
        """Validate and checkpoint as is due. A run that was paused while validating does it on resuming."""
        step = self._state.step
        if step and (ends_epoch or step == self._total) and self._state.validated_step != step:
            self._validate()
            self._checkpoint()
        elif self._writer.is_due(step) and step > (self._job.checkpoint.step if self._job.checkpoint else 0):
            self._checkpoint()

    def _order(self, seen: int) -> Iterator[order.MicroBatch]:
        """This worker's micro-batches for the rest of the run, so that loading runs on across epochs."""
        config = self._job.config
        split = self._feed.split
        geometry = self._geometry
        end = config.epochs * geometry.samples if config.growth.enabled else geometry.samples_after(self._total)
        whole = order.shuffled_whole(split.group_bytes)
        for epoch in range(seen // geometry.samples, ceil_div(end, geometry.samples)):
            first, last = (min(max(edge - epoch * geometry.samples, 0), geometry.samples) for edge in (seen, end))
            numbers = range(first // geometry.micro_batch, ceil_div(last, geometry.micro_batch))
            plan = order.EpochOrder(geometry, split.group_rows, config.seed, epoch, whole=whole)
            yield from map(plan.micro_batch, geometry.share(numbers, self._collective.rank, self._collective.size))

    def _validate(self) -> None:
        state = self._state
        loss = self._journal.epoch_mean()
        # A validation that an earlier attempt left is finished, or a short budget would never get past it.
        has_stepped = state.step > (self._job.checkpoint.step if self._job.checkpoint else 0)
        measured = self._evaluator.measure(state.model, "val", self._heartbeat, may_pause=has_stepped)
        if measured is None:
            self._pause()
        state.metrics = {"train_loss": loss} | measured
        state.validated_step = state.step
        self._emit(Validated(step=state.step, metrics=state.metrics))

    def _pause(self) -> NoReturn:
        """Only rank 0 hears of a pause. It needs nothing from the others, which the driver ends."""
        self._checkpoint()
        self._writer.wait()
        raise RunStoppedError(f"Paused after step {self._state.step}.")

    def _checkpoint(self) -> None:
        if self._leads:
            self._journal.flush()
            self._writer.save(self._state, self._stepper.settle_seconds)
