"""What a worker tells its driver. An `Event` joins the run's stored history, and the other messages only control."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Message:
    """The fields of every message are of JSON's types."""


Send = Callable[[Message], None]


@dataclass(frozen=True)
class Event(Message):
    """A line of events.jsonl. Its `kind` and the names of its fields are a stored format."""

    kind: ClassVar[str]


@dataclass(frozen=True)
class WorkerJoined(Event):
    kind = "worker"

    rank: int
    backend: str
    gpu: str | None
    host: str
    pid: int
    device: str


@dataclass(frozen=True)
class StepTaken(Event):
    kind = "step"

    step: int
    epoch: int
    lr: float
    train_loss: float
    noise_scale: float | None = None  # It is stored only where it was measured.


@dataclass(frozen=True)
class BatchGrown(Event):
    kind = "growth"

    step: int
    batch_size: int


@dataclass(frozen=True)
class Validated(Event):
    kind = "validation"

    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class CheckpointWritten(Event):
    kind = "checkpoint"

    step: int
    best_step: int | None


@dataclass(frozen=True)
class Notice(Message):
    """A sentence for the user. With `once`, it is shown once however many workers and attempts send it."""

    text: str
    once: bool = False


@dataclass(frozen=True)
class Evaluating(Message):
    done: int


@dataclass(frozen=True)
class ComputingFeatures(Message):
    done: int
    total: int


@dataclass(frozen=True)
class Beat(Message):
    """A worker's heartbeat. Its counts and times are totals since the worker started."""

    batches: int  # of training and of evaluation
    exchanges: int  # that it has reached
    busy_seconds: float  # in loading and computing its `micro_batches`
    micro_batches: int
    times: dict[str, float]  # "steps", and their seconds of "data", "compute" and "exchange"
    is_excused: bool  # whether it is waiting for storage or a checkpoint


@dataclass(frozen=True)
class WriteRequest(Message):
    """Sending this blocks until the driver has stored all earlier events, and has seen that it still holds the run."""
