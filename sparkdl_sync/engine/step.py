"""One step of synchronous SGD: accumulate, reduce, update."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.buffers import RunningBuffers
from sparkdl_sync.engine.comm.buckets import GradientBuckets, in_pieces, norm_of, piece_norms
from sparkdl_sync.engine.comm.collective import Collective
from sparkdl_sync.engine.comm.compression import Compressor, Float16, PowerSgd
from sparkdl_sync.engine.comm.sparse_rows import SparseGradients, TouchedRows
from sparkdl_sync.engine.heartbeat import Stopwatch
from sparkdl_sync.engine.journal import Outcome
from sparkdl_sync.engine.micro_batch import EagerPass, extra_sizes
from sparkdl_sync.engine.optim import lazy_rows
from sparkdl_sync.engine.paces import Paces
from sparkdl_sync.engine.randomness import seed_generators
from sparkdl_sync.engine.replay import Replayer
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.task import Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.passes import measures_noise
from sparkdl_sync.schedule.steps import Step


class Stepper:
    """Takes the steps of one worker. `gain` multiplies the gradients and the changes to running statistics.

    After a step, `is_gathered` says whether a checkpoint may be written now, and `paces`
    has each worker's recent seconds for a micro-batch. All workers agree on both.
    """

    def __init__(self, config: RunConfig, task: Task, state: TrainState, worker: Worker, gain: float = 1) -> None:
        self._config = config
        self._task = task
        self._state = state
        self._shards = shards = state.shards
        self._gain = gain
        self._collective = worker.collective
        self._heartbeat = worker.heartbeat
        self._processor = processor = worker.processor
        self._watch = Stopwatch(worker.heartbeat, cuda=processor.is_cuda)
        self._buffers = RunningBuffers(state.model, processor.device, state.unbounded, is_static=task.is_static)
        self._compressor = _compressor(config, state, worker.collective)
        is_lazy = lazy_rows.updates_rows_alone(state.optimizer) and (
            config.local_steps == 1 or config.updates == "hogwild"
        )
        tables = lazy_rows.sparse_tables(state.model) if is_lazy else []
        self._sparse = SparseGradients(tables, worker.collective, exact=config.exact)
        sizes = [sum(extra_sizes(task, self._buffers)), worker.collective.size]
        self._tracks_use = not task.is_static and config.local_steps == 1
        self._buckets = GradientBuckets(
            state.model.named_parameters(),
            worker.collective,
            extras=sum(sizes),
            exact=config.exact,
            track_use=self._tracks_use,
            bucket_bytes=config.exchange.bucket_mb * 2**20,
            compressor=self._compressor,
            apart={*tables, *shards.lent},
        )
        of_passes, of_paces = self._buckets.extras.split(sizes)
        self._eager = EagerPass(task, state, processor, self._buckets, of_passes, self._buffers, gain)
        has_choice = config.exchange.follow_pace and 1 < worker.collective.size < config.lane_count
        # Workers that borrow weights wait for each other at every layer, and so all have one pace.
        self._paces = Paces(of_paces, worker.collective.rank) if has_choice and not shards.lends_weights else None
        self.paces: Sequence[float] = ()
        may_replay = processor.uses_graphs and task.is_static and not shards.lends_weights
        self._replayer = Replayer(self._eager, config, worker) if may_replay else None
        self.is_gathered = True
        self.gather_seconds = 0.0
        # The scaler starts on first use, and a worker may have no micro-batch in its first step.
        state.scaler.scale(torch.zeros((), device=processor.device))

    def take(
        self, step: Step, share: Sequence[int], batches: Iterator[Batch], rate: float, *, gather: bool = False
    ) -> list[Outcome]:
        """Compute this worker's `share` of a step's micro-batches, sum over the workers, and update.

        Of micro-batches that are merged into one pass, `share` has only the first.
        If any worker asks to `gather`, a checkpoint may be written afterwards. The request travels with the gradients.
        """
        sums = self._eager.sums
        self._watch.start()
        self._task.in_mode(self._state.model, training=True)
        self._buckets.zero()
        self._buffers.begin_step()
        self._accumulate(step, share, batches)
        sums.gather_requests.fill_(gather)
        if self._paces:
            self._paces.offer(self._watch.pace)
        self._watch.mark()

        self._heartbeat.reach_exchange()
        self._buckets.reduce()
        touched = self._sparse.reduce()
        self._gather(sums.gather_requests)
        self._watch.mark()

        of_tables = [rows.values for rows in touched.values()]
        gradients = [sums.gradients, *of_tables, *self._shards.summed(fills_unused=not self._tracks_use)]
        norm = functools.partial(self._norm, of_tables)
        squared_norms = self._squared_norms(step, norm()) if measures_noise(self._config, step) else []
        if self._task.step.weighs_rows:
            self._divide_by_weight(gradients)
        if self._config.clip_norm:
            self._clip(gradients, norm(), self._config.clip_norm)
        mean_loss = sums.loss * (step.batch_size / step.samples)
        if self._buffers.size:
            self._update_buffers(step, share)
        self._update(step, rate, touched, norm)
        self._watch.stop()
        if self._paces:
            self.paces = self._paces.read()
        self._state.progress.step = step.number
        self._state.progress.samples_seen = step.samples_before + step.samples
        numbers = torch.stack([mean_loss, *squared_norms])
        return [Outcome(step, rate, torch.cat([sums.logged.view(-1), numbers]) if len(sums.logged) else numbers)]

    def finish(self) -> None:
        """End the training. Every worker has its own weights already."""

    def _accumulate(self, step: Step, share: Sequence[int], batches: Iterator[Batch]) -> None:
        """During the last micro-batch, each bucket starts to travel as soon as it is complete."""
        measured = self._measured(step) if measures_noise(self._config, step) else ()
        for number in self._shards.rounds(share):
            with self._watch.waiting_for_data():
                batch = self._task.stage(next(batches))
            if number != share[0]:
                self._buckets.make_room()
            elif self._replayer:
                self._replayer.prepare(batch, step.batch_size)
            # Among the meetings, workers would start a bucket's sum at different places.
            on_complete = self._buckets.send if number == share[-1] and not self._shards.lends_weights else None
            self._processor.seed(draws.stream_seed(self._config.seed, "dropout", step.epoch, number))
            if self._replayer and self._replayer.suits(batch, step.batch_size):
                self._replayer.run(batch, on_complete)
            else:
                self._eager.run(batch, step.batch_size, on_complete, measure_noise=number in measured)
            self._sparse.collect()
            self._buffers.collect_irregular(self._eager.sums.buffer_changes, number)
            self._watch.count(len(batch.parts) or 1)
            self._heartbeat.count_batch()

    def _measured(self, step: Step) -> range:
        """Give the micro-batches whose own gradients the noise is measured by."""
        return step.micro_batches[:1] if self._task.micro_batches_in_a_pass > 1 else step.micro_batches

    def _norm(self, of_tables: list[Tensor]) -> Tensor:
        """Give the norm of the step's whole gradient, which has the same bits wherever its parts are."""
        pieces = self._buckets.pieces + [piece for values in of_tables for piece in in_pieces(values.contiguous())]
        return norm_of([*([piece_norms(pieces)] if pieces else []), *self._shards.norms()]).float()

    def _squared_norms(self, step: Step, norm: Tensor) -> list[Tensor]:
        """Give the mean squared norm of a micro-batch's gradient, and the squared norm of the whole step's."""
        summed = self._eager.sums.squared_norms
        scale = self._state.scaler.scale(torch.ones_like(summed)).square()
        return [summed * (len(step.micro_batches) ** 2 / len(self._measured(step))) / scale, norm.square() / scale]

    def _gather(self, requests: Tensor) -> None:
        if isinstance(self._compressor, PowerSgd) or self._shards.is_divided:
            self.is_gathered = bool(requests)
        if isinstance(self._compressor, PowerSgd) and self.is_gathered:
            started = time.monotonic()
            with self._heartbeat.checkpointing():
                self._compressor.gather_errors()
            self.gather_seconds = time.monotonic() - started

    def _divide_by_weight(self, gradients: list[Tensor]) -> None:
        """Turn the sums into means over the whole step's weight. A step whose rows are all ignored has no gradient."""
        sums = self._eager.sums
        ratio = torch.where(sums.weight > 0, sums.rows / sums.weight, 0)
        for total in (*gradients, sums.loss):
            total.mul_(ratio)

    def _clip(self, gradients: list[Tensor], norm: Tensor, largest: float) -> None:
        """Scale the whole step's gradient down to a norm, as torch's `clip_grad_norm_` does."""
        true_norm = norm / self._state.scaler.scale(torch.ones_like(norm))
        factor = (largest / (true_norm + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor)

    def _update_buffers(self, step: Step, share: Sequence[int]) -> None:
        changes = self._eager.sums.buffer_changes
        summed = share if self._config.local_steps > 1 else step.micro_batches
        self._buffers.apply(changes, max(1, len(summed)))
        if not self._task.is_static:
            micro = self._config.micro_batch
            rows = {n: min(micro, step.samples - (n - step.micro_batches[0]) * micro) for n in summed}
            weights = {number: self._gain * count / step.batch_size for number, count in rows.items()}
            self._buffers.combine_irregular(changes, weights, share, self._collective)

    def _update(
        self, step: Step, rate: float, touched: dict[nn.Parameter, TouchedRows], norm: Callable[[], Tensor]
    ) -> None:
        state = self._state
        if not self._task.is_static:
            # A user's optimizer may draw random numbers, and every worker must draw the same.
            seed = draws.stream_seed(self._config.seed, "update", step.number)
            seed_generators(seed)
            self._processor.seed(seed)
        for group in state.optimizer.param_groups:
            group["lr"] = rate * (group["initial_lr"] / self._config.lr.base)
        with lazy_rows.narrowed(state.optimizer, touched):
            self._shards.update(state.optimizer, state.scaler, norm)
        state.scaler.update()
        if state.averaged and self._config.ema:
            # The average then spans the same samples, whatever the batch is.
            state.averaged.update(self._config.ema ** (step.samples / self._config.lr.base_batch))


def _compressor(config: RunConfig, state: TrainState, collective: Collective) -> Compressor | None:
    if config.compression == "powersgd":
        return PowerSgd(collective, state.compression, config.compression_rank, config.seed, exact=config.exact)
    return Float16(collective) if config.compression == "float16" else None
