"""Reads a run's events once, into series that are small enough to draw."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.runs.events import StoredEvent, read_events
from sparkdl_sync.runs.folder import RunFolder

POINTS = 300
PHASES = ("data", "compute", "exchange")
_SLOW_RATIO = 1.4
_ADVICE = {
    "data": ("loading data", ". Give workers more cores. Photographs load sooner if prepared with --max-side."),
    "compute": ("computing", ", so more or faster workers would help."),
    "exchange": ("the exchange of gradients", ". Use a larger batch or fewer workers."),
}
Series = list[tuple[float, float]]


@dataclass
class Summary:
    """What is shown of one run."""

    name: str
    status: dict[str, Any]
    curves: dict[str, Series] = field(default_factory=lambda: defaultdict(list))  # by step
    epochs: dict[int, int] = field(default_factory=dict)  # of each step that was validated
    attempts: list[StoredEvent] = field(default_factory=list)
    times: list[StoredEvent] = field(default_factory=list)  # of the attempt that took most steps, by rank


class Smoother:
    """Averages values over runs of steps, so that a curve has about POINTS points."""

    def __init__(self, series: Series, total_steps: int) -> None:
        self._series = series
        self._width = ceil_div(total_steps, POINTS)
        self._count = 0

    def add(self, step: int, value: float) -> None:
        """Average a value into the last point, or start the next point with it."""
        if self._count in (0, self._width):
            self._series.append((step, value))
            self._count = 1
        else:
            self._count += 1
            self._series[-1] = (step, self._series[-1][1] + (value - self._series[-1][1]) / self._count)


def summarise(folder: RunFolder, name: str) -> Summary:
    """Read a run's status and events."""
    summary = Summary(name, folder.status())
    batch_size = folder.config().batch_size
    curves = summary.curves
    total = summary.status["total_steps"]
    smoothers = {key: Smoother(curves[key], total) for key in ("train_loss", "lr")}
    smoothers["noise_scale"] = Smoother(curves["noise_scale"], ceil_div(total, 5))
    curves["batch_size"].append((0, batch_size))
    mark: StoredEvent | None = None  # the step from which the next point of throughput is measured
    epoch = 0
    for event in read_events(folder.events_file):
        kind = event["kind"]
        if kind == "step":
            epoch = event["epoch"]
            for key in event.keys() - smoothers.keys():
                if key.startswith("train_"):
                    smoothers[key] = Smoother(curves[key], total)
            for key, smoother in smoothers.items():
                if key in event:
                    smoother.add(event["step"], event[key])
            if mark and event["time"] - mark["time"] >= 1 and event["step"] - mark["step"] >= total / 60:
                samples = (event["step"] - mark["step"]) * batch_size
                curves["throughput"].append((event["step"], samples / (event["time"] - mark["time"])))
                mark = None
            mark = mark or event
        elif kind == "growth":
            curves["batch_size"] += [(event["step"], batch_size), (event["step"], event["batch_size"])]
            batch_size = event["batch_size"]
            mark = None
        elif kind == "validation":
            summary.epochs[event["step"]] = epoch
            for key, value in event["metrics"].items():
                if key.startswith("val_") and key != "val_count":
                    curves[key].append((event["step"], value))
        elif kind == "attempt":
            summary.attempts.append(event | {"workers": 0, "ending": "", "ended": event["time"]})
            mark = None
        elif kind == "times" and event["workers"][0]["steps"] >= (summary.times[0]["steps"] if summary.times else 1):
            summary.times = event["workers"]
        if summary.attempts:
            attempt = summary.attempts[-1]
            if kind == "worker":
                attempt["workers"] += 1
            attempt["ended"] = event["time"]
            attempt["ending"] = event.get("reason") or event.get("error") or event.get("state") or attempt["ending"]
    curves["batch_size"].append((summary.status["step"], batch_size))
    return summary


def useful_batch(run: Summary) -> str:
    """Say in a sentence how large a batch is useful. It is empty if the noise was not measured."""
    noise = [value for _, value in run.curves["noise_scale"]]
    if len(noise) < 3:
        return ""
    third = len(noise) // 3
    early, late = (float(f"{statistics.median(part):.2g}") for part in (noise[:third], noise[-third:]))
    return (
        f"By the gradient noise scale, the largest useful batch is about {early:,.0f} early in this run and "
        f"{late:,.0f} late in it. Well below that, twice the batch needs half the steps; far above it, no fewer."
    )


class StepTime(NamedTuple):
    """The seconds that one worker spends in each phase of an average step."""

    host: str
    phases: dict[str, float]
    share: float = 0  # of the micro-batches, if they were counted
    pace: float = 0  # the seconds for one of them

    @property
    def total(self) -> float:
        """The seconds of the whole step."""
        return sum(self.phases.values())


def step_times(times: list[StoredEvent]) -> list[StepTime]:
    """Turn each worker's total times into those of an average step."""
    counts = [worker.get("micro_batches", 0) for worker in times]
    return [
        StepTime(
            worker["host"],
            {phase: worker[phase] / max(worker["steps"], 1) for phase in PHASES},
            share=count and count / sum(counts),
            pace=count and worker["busy_seconds"] / count,
        )
        for worker, count in zip(times, counts, strict=True)
    ]


def slow_workers(workers: list[StepTime]) -> Iterator[str]:
    """Name each worker that has taken much longer for a micro-batch than the others."""
    usual = statistics.median_low([worker.pace for worker in workers if worker.pace] or [0])
    for rank, worker in enumerate(workers):
        if worker.pace > _SLOW_RATIO * usual:
            yield (
                f"Rank {rank} on {worker.host} is slow: a micro-batch takes it {worker.pace / usual:.1f} times as "
                f"long, and it has computed {worker.share:.0%} of them."
            )


def bottleneck(workers: list[StepTime]) -> str:
    """Say what takes most of a step, and what would help.

    Waiting for a slower worker counts as exchange, so only the least such time is the exchange's own.
    """
    step = max(worker.total for worker in workers)
    exchanges = [worker.phases["exchange"] for worker in workers]
    busy = [worker.phases["data"] + worker.phases["compute"] for worker in workers]
    slowest = busy.index(max(busy))
    shares = workers[slowest].phases | {"exchange": min(exchanges)}
    phase = max(shares, key=lambda name: shares[name])
    what, advice = _ADVICE[phase]
    sentence = f"The bottleneck is {what}, which takes {shares[phase] / step:.0%} of a step{advice}"
    waiting = max(exchanges) - min(exchanges)
    if waiting > step / 5:
        sentence += f" The others wait for rank {slowest}, for up to {waiting / step:.0%} of a step."
    return sentence
