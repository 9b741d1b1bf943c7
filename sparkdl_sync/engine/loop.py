"""The training loop of one worker."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import torch

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.averaging import derive_again
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.checkpointing import CheckpointWriter
from sparkdl_sync.engine.evaluation import Evaluation, evaluate
from sparkdl_sync.engine.feed import Feeds
from sparkdl_sync.engine.journal import Journal
from sparkdl_sync.engine.local_sgd import HogwildStepper, LocalStepper
from sparkdl_sync.engine.state import Best, TrainState
from sparkdl_sync.engine.step import Stepper
from sparkdl_sync.engine.task import Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.errors import RunStoppedError
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.runs.diagnosis import Standing
from sparkdl_sync.runs.messages import BatchGrown, Message, StoppedEarly, Validated
from sparkdl_sync.schedule import draws, noise, order
from sparkdl_sync.schedule.passes import merged, passes
from sparkdl_sync.schedule.rates import rate_of_step
from sparkdl_sync.schedule.shares import Deal, Dealer
from sparkdl_sync.schedule.steps import Geometry, Step

# About what a new deal costs. A worker that takes over a streamed lane must first read its row groups.
_CHANGE_SECONDS_IN_MEMORY = 0.02
_CHANGE_SECONDS_STREAMED = 2.0


def _stepper_class(config: RunConfig) -> type[Stepper | LocalStepper]:
    if config.updates == "hogwild":
        return HogwildStepper
    return LocalStepper if config.local_steps > 1 else Stepper


class Trainer:
    """Trains a task from a state that all workers share, as `start_alike` leaves it.

    On the first worker, `judge` compares each validation with chance.
    """

    def __init__(
        self,
        config: RunConfig,
        task: Task,
        state: TrainState,
        feeds: Feeds,
        checkpoints: Checkpoints,
        worker: Worker,
        judge: Callable[[Evaluation], Standing] = lambda _: Standing(),
    ) -> None:
        self._judge = judge
        self._config = config
        self._task = task
        self._state = state
        self._progress = state.progress
        self._feeds = feeds
        self._worker = worker
        self._first_step = state.progress.step
        self._geometry = Geometry.of(config, feeds.train.split.rows).grown(state.progress.growth)
        self._is_shuffled_whole = order.shuffled_whole(feeds.train.split.group_bytes)
        self._epoch_order = functools.lru_cache(2)(self._new_epoch_order)
        self._dealer = self._new_dealer()
        self._stepper = _stepper_class(config)(config, task, state, worker)
        self._journal = Journal(
            state.progress, self._geometry.samples, config.micro_batch, self._report, task.step.logged
        )
        self._writer = CheckpointWriter(checkpoints, config.checkpoint, state, worker)
        self._evaluation: Evaluation | None = None

    def run(self) -> Evaluation:
        """Train to the end, leave the weights to export in the model, and give their validation.

        It raises RunStoppedError if the driver asks for a pause.
        """
        progress = self._progress
        self._close_step(ends_epoch=progress.samples_seen % self._geometry.samples == 0)
        with self._writer:
            while progress.step < self._last_step:
                self._take_steps(self._dealer.deal)
        if self._is_out_of_patience and progress.step < self._planned_steps:
            self._report(StoppedEarly(progress.step))
        self._stepper.finish()
        self._return_to_best()
        # An earlier attempt may have done the last validation, perhaps with fewer metrics.
        evaluation = self._evaluation or self._evaluate(may_pause=False)
        added = {name: value for name, value in evaluation.named("val").items() if name not in progress.metrics}
        progress.metrics = progress.metrics | added
        return evaluation

    def _take_steps(self, deal: Deal) -> None:
        """Train for as long as a deal holds, and with it all that is read ahead."""
        with contextlib.closing(self._feeds.train.batches(self._order(deal))) as batches:
            while self._progress.step < self._last_step and self._dealer.deal is deal:
                step = self._geometry.step(self._progress.step + 1)
                rate = rate_of_step(self._config, self._geometry, step)
                share = [numbers[0] for numbers in self._passes(deal, step)]
                self._journal.add(self._stepper.take(step, share, batches, rate, gather=self._wants_checkpoint(step)))
                self._dealer.see(self._stepper.paces)
                if self._config.growth.enabled and step.number % noise.DECIDE_EVERY == 0:
                    self._grow(step)
                if self._stepper.is_gathered:
                    self._close_step(ends_epoch=step.ends_epoch)
                    if self._worker.heartbeat.pause_wanted and step.number < self._last_step:
                        self._pause()

    def standing(self, evaluation: Evaluation) -> Standing:
        """Compare a validation with chance, and with the epochs before it."""
        now = self._judge(evaluation) if self._worker.is_first else Standing()
        return Standing(now.chance, now.has_learned or self._progress.has_learned)

    @property
    def _planned_steps(self) -> int:
        return self._geometry.total_steps(self._config.epochs, self._config.max_steps)

    @property
    def _last_step(self) -> int:
        return self._progress.step if self._is_out_of_patience else self._planned_steps

    @property
    def _is_out_of_patience(self) -> bool:
        best = self._state.best
        patience = self._config.patience
        return best is not None and (
            self._has_missed_a_hurdle(best) or best.validations_since >= (patience or math.inf)
        )

    def _has_missed_a_hurdle(self, best: Best) -> bool:
        """Hurdles are taken at the ends of epochs, by the best value so far."""
        progress = self._progress
        epochs, within = divmod(progress.samples_seen, self._geometry.samples)
        if not self._config.hurdles or within or progress.validated_step != progress.step or not best.score:
            return False
        sign = 1 if self._task.goal[0].higher_is_better else -1
        return any(
            best.score[0] < sign * value for part, value in self._config.hurdles if epochs / self._config.epochs >= part
        )

    def _return_to_best(self) -> None:
        """Put the best weights back, with their step and their metrics. No checkpoint is written after this."""
        best = self._state.best
        progress = self._progress
        if best is None or best.step in (0, progress.step) or best.is_beaten_by(progress.score):
            return
        self._state.result.changing.load_state_dict(best.weights)
        progress.step = best.step
        progress.metrics = best.metrics
        self._evaluation = None

    def _new_dealer(self) -> Dealer:
        """While a growing batch is small, its steps take the lanes in turn, and several lanes are dealt as one."""
        geometry = self._geometry
        per_step = geometry.step(self._progress.step + 1).batch_size // geometry.micro_batch
        lanes = geometry.lanes if geometry.lanes % per_step else per_step
        change_seconds = _CHANGE_SECONDS_IN_MEMORY if self._is_shuffled_whole else _CHANGE_SECONDS_STREAMED
        return Dealer(lanes, per_step, self._worker.collective.size, change_seconds)

    def _passes(self, deal: Deal, step: Step) -> list[Sequence[int]]:
        share = deal.share(step.micro_batches, self._worker.collective.rank)
        return passes(self._config, step, share, self._task.micro_batches_in_a_pass)

    def _order(self, deal: Deal) -> Iterator[order.MicroBatch]:
        """Give this worker's passes for the rest of the run, so that loading runs on across epochs."""
        steps = self._geometry.steps(self._progress.step, self._last_step)
        return (
            merged(list(map(self._epoch_order(step.epoch).micro_batch, numbers)))
            for step in steps
            for numbers in self._passes(deal, step)
        )

    def _new_epoch_order(self, epoch: int) -> order.EpochOrder:
        rows = self._feeds.train.split.group_rows
        return order.EpochOrder(self._geometry, rows, self._config.seed, epoch, whole=self._is_shuffled_whole)

    def _grow(self, step: Step) -> None:
        """Let the batch follow the noise. Rank 0 decides, because another kind of processor may round differently."""
        self._journal.flush()
        progress = self._progress
        wanted = noise.next_batch(step.batch_size, progress.noise, self._config.largest_batch, self._geometry.samples)
        decided = torch.tensor([wanted], device=self._worker.processor.device)
        self._worker.collective.broadcast(decided, "batch size")
        if (size := int(decided)) != step.batch_size:
            progress.growth.append((step.number, size))
            self._geometry = self._geometry.grown(progress.growth)
            self._dealer = self._new_dealer()
            self._report(BatchGrown(step.number, size))

    def _wants_checkpoint(self, step: Step) -> bool:
        is_due = self._worker.is_first and (self._worker.heartbeat.pause_wanted or self._writer.is_due(step.number))
        return is_due or step.ends_epoch or step.number == self._last_step

    def _close_step(self, *, ends_epoch: bool) -> None:
        """Validate and checkpoint as is due. A run that was paused while validating does it on resuming.

        A sharded run comes here only when a checkpoint has been asked for.
        """
        step = self._progress.step
        if step and (ends_epoch or step == self._last_step) and self._progress.validated_step != step:
            self._validate(ends_epoch=ends_epoch)
            self._checkpoint()
        elif step > self._first_step and (self._state.shards.is_divided or self._writer.is_due(step)):
            self._checkpoint()

    def _validate(self, *, ends_epoch: bool) -> None:
        progress = self._progress
        of_training = self._journal.epoch_means()
        if self._state.averaged:
            self._complete_average()
        # A validation that an earlier attempt left is finished, or a short budget would never get past it.
        self._evaluation = self._evaluate(may_pause=progress.step > self._first_step)
        progress.metrics = of_training | self._evaluation.named("val")
        progress.score = self._evaluation.score(self._task.goal)
        progress.validated_step = progress.step
        standing = self.standing(self._evaluation)
        # A validation at max_steps must leave no trace, or a run that is taken further would depend on it.
        if ends_epoch:
            progress.has_learned = standing.has_learned
        if self._state.best and ends_epoch:
            self._state.best.offer(progress.step, progress.score, progress.metrics, self._state.result.changing)
        self._report(Validated(progress.step, progress.metrics, *standing))

    def _complete_average(self) -> None:
        """Give the averaged weights the buffers that follow from them. Every worker derives the same."""
        model = self._task.in_mode(self._state.result.model, training=True)

        @functools.cache
        def first_batch() -> Batch:
            feed = self._feeds.validation
            planned = next(order.evaluation_share(feed.split.group_rows, self._config.micro_batch, 0, 1))
            (batch,) = (each.map(torch.clone) for each in feed.batches([planned]))
            return batch

        def one_pass() -> None:
            with self._worker.processor.autocast():
                self._task.rehearse(model, first_batch())
            self._worker.heartbeat.count_batch()

        self._worker.processor.seed(draws.stream_seed("derived buffers"))
        with self._state.shards.lending():
            derive_again(model, self._state.model, self._task.derived_buffers, one_pass)

    def _evaluate(self, *, may_pause: bool) -> Evaluation:
        shards = self._state.shards

        def between_batches() -> None:
            if may_pause and self._worker.heartbeat.pause_wanted and not shards.is_divided:
                self._pause()

        size = self._config.micro_batch * self._task.micro_batches_in_a_pass
        return evaluate(
            self._task,
            self._state.result.model,
            self._feeds.validation,
            size,
            self._worker,
            between_batches,
            shards.rounds,
        )

    def _pause(self) -> NoReturn:
        """Checkpoint and stop. The driver ends the other workers. If they hold shards, those are written already."""
        self._checkpoint()
        self._writer.wait()
        raise RunStoppedError(f"Paused after step {self._progress.step}.")

    def _checkpoint(self) -> None:
        if self._worker.is_first or self._state.shards.is_divided:
            self._journal.flush()
            self._writer.save(self._stepper.gather_seconds)

    def _report(self, message: Message) -> None:
        if self._worker.is_first:
            self._worker.send(message)
