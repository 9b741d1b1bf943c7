"""Forecasts a run's time on any number of workers, from one worker's speeds and the network's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.schedule.footprint import Footprint, Memory

MOST_WORKERS = 1024
# Of an Ethernet frame of 1,538 bytes with its gap, TCP carries 1,448.
PAYLOAD = 1448 / 1538
_GOOD_EFFICIENCY = 0.8


@dataclass(frozen=True)
class Speeds:
    """How many seconds each part of its work takes one worker."""

    compute: float  # one micro-batch, forward and backward
    load: float  # one micro-batch
    evaluate: float  # one micro-batch
    # What a step sends: the part of `compute` that is still to come when each is ready, and its bytes.
    messages: Sequence[tuple[float, int]]
    update: float = 0.0  # once in a step
    deviation: float = 0.0  # of `compute`, between micro-batches
    loads_on_the_side: bool = True  # or else loading takes its time from computing
    start: float = 0.0


@dataclass(frozen=True)
class Network:
    """How quickly workers exchange data, within a host and between hosts."""

    bits_a_second: float  # of each host, each way
    latency: float  # of one hop
    workers_a_host: int
    host_bytes_a_second: float  # of a sum within a host
    turnaround: float = 0.0  # for the back end to begin a sum between hosts

    def seconds(self, size: int, workers: int) -> float:
        """Give the time to sum `size` bytes. In a ring of n, each member sends its share 2(n - 1) times."""
        hosts = ceil_div(workers, self.workers_a_host)
        together = min(workers, self.workers_a_host)
        within = 2 * (together - 1) / together * size / self.host_bytes_a_second
        hop = size / hosts * 8 / (self.bits_a_second * PAYLOAD) + self.latency
        return within + 2 * (hosts - 1) * hop + (self.turnaround if hosts > 1 else 0)


@dataclass(frozen=True)
class Forecast:
    """How a run would go on one number of workers."""

    workers: int
    batch_size: int  # above the recipe's where that has no work for so many
    step_seconds: float
    seconds: float
    efficiency: float
    bottleneck: str
    shard: str
    state_mb: float  # of weights, gradients and optimizer, on each worker
    fits: bool

    @property
    def worker_hours(self) -> float:
        """The run's hours, summed over its workers."""
        return self.workers * self.seconds / 3600


@dataclass(frozen=True)
class Model:
    """A model of one run's time, as a function of the number of workers."""

    config: RunConfig
    samples: int
    val_samples: int
    speeds: Speeds
    network: Network
    footprint: Footprint
    memory: Memory

    def table(self) -> list[Forecast]:
        """Forecast each power of two of workers, and the most that the recipe's batch can use."""
        sizes = {2**power for power in range(MOST_WORKERS.bit_length())} | {min(self._lanes, MOST_WORKERS)}
        return [self.forecast(workers) for workers in sorted(sizes)]

    def forecast(self, workers: int) -> Forecast:
        """Forecast the run on this many workers. The batch is enlarged if some would have no work."""
        batch = max(self.config.batch_size, workers * self.config.micro_batch)
        parts = self._step(batch, workers)
        seconds = self._seconds(batch, workers)
        alone = self._seconds(batch, 1)
        level = self._level(workers)
        state_mb = self.footprint.state_mb(level, workers, is_gpu=self.memory.is_gpu)
        # Computing is the work itself. Anything else is named once it takes a fifth of a step.
        loss = max(parts.keys() - {"compute"}, key=lambda name: parts[name])
        bottleneck = loss if parts[loss] > sum(parts.values()) / 5 else "compute"
        total = seconds + self.speeds.start
        efficiency = alone / workers / seconds
        fits = state_mb <= self.memory.mb
        return Forecast(workers, batch, sum(parts.values()), total, efficiency, bottleneck, level, state_mb, fits)

    def recommend(self, deadline: float | None, worker_hours: float | None) -> Forecast | None:
        """Choose a number of workers for the recipe's own batch size, or None if none keeps the limits.

        With a deadline it is the cheapest, with only a budget the quickest, and else the quickest that is efficient.
        """
        fitting = [
            forecast
            for forecast in map(self.forecast, range(1, min(self._lanes, MOST_WORKERS) + 1))
            if forecast.fits
            and forecast.seconds <= (deadline or math.inf)
            and forecast.worker_hours <= (worker_hours or math.inf)
        ]
        fitting = [forecast for forecast in fitting if forecast.state_mb <= self.memory.roomy_mb] or fitting
        if deadline:
            return min(fitting, key=lambda forecast: forecast.worker_hours, default=None)
        efficient = [forecast for forecast in fitting if worker_hours or forecast.efficiency >= _GOOD_EFFICIENCY]
        return min(efficient or fitting[:1], key=lambda forecast: forecast.seconds, default=None)

    def _level(self, workers: int) -> str:
        return self.footprint.best_level(self.memory, workers)

    @property
    def _lanes(self) -> int:
        return min(self.config.lane_count, self.config.batch_size // self.config.micro_batch)

    def _seconds(self, batch: int, workers: int) -> float:
        config = self.config
        speeds = self.speeds
        whole, rest = divmod(self.samples, batch)
        epoch = whole * sum(self._step(batch, workers).values())
        if rest:
            epoch += sum(self._step(rest, workers).values())
        epochs = min(config.epochs, (config.max_steps or math.inf) / ceil_div(self.samples, batch))
        each = max(speeds.evaluate, speeds.load) if speeds.loads_on_the_side else speeds.evaluate + speeds.load
        validation = ceil_div(self.val_samples, config.micro_batch * workers) * each
        return epochs * epoch + math.ceil(epochs) * validation

    def _step(self, samples: int, workers: int) -> dict[str, float]:
        """Give the seconds of each part of one step."""
        speeds = self.speeds
        turns = math.ceil(samples / self.config.micro_batch / workers)
        loading = max(0.0, speeds.load - speeds.compute) if speeds.loads_on_the_side else speeds.load
        # A step lasts as long as its slowest worker: Blom's formula for the largest of n normal draws.
        slowest = NormalDist().inv_cdf((workers - 0.375) / (workers + 0.25))
        return {
            "compute": turns * speeds.compute + speeds.update,
            "loading": turns * loading,
            "exchange": self._exchange(workers, turns),
            "stragglers": slowest * speeds.deviation * math.sqrt(turns),
        }

    def _exchange(self, workers: int, turns: int) -> float:
        """A broadcast sends half of what a sum does. Nothing that sharding adds is taken to overlap with computing."""
        trained = sum(self.footprint.trained)
        match self._level(workers):
            case "all":
                # In each turn the weights are broadcast twice, and their gradients summed.
                weights = trained + sum(self.footprint.frozen)
                return turns * self.network.seconds(weights + trained * (1 + self.config.exact), workers)
            case "optimizer":
                return self._exposed(workers) + self.network.seconds(trained // 2, workers)
        return self._exposed(workers)

    def _exposed(self, workers: int) -> float:
        """Give how long the exchange goes on after the last backward pass."""
        speeds = self.speeds
        network = self.network
        every = self.config.local_steps
        if every > 1:  # The weights and the optimizer's state travel, with no overlap.
            copies = 3 if self.config.optimizer.name in ("adamw", "lamb") else 2
            return network.seconds(copies * sum(size for _, size in speeds.messages), workers) / every
        overlaps = speeds.loads_on_the_side or workers > network.workers_a_host
        end = -math.inf
        for to_come, size in speeds.messages:
            ready = -to_come * speeds.compute if overlaps else 0.0
            end = max(end, ready) + network.seconds(size, workers)
        return max(0.0, end)
