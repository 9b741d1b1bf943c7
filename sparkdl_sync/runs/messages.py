"""What a worker tells its driver. An `Event` joins the run's stored history, and the other messages only control."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Message:
    """The base of all messages. Each subclass is a frozen dataclass.

    A message travels as its class's name and its fields, which must be of JSON's types.
    """

    types: ClassVar[dict[str, type[Message]]] = {}

    def __init_subclass__(cls) -> None:
        Message.types[cls.__name__] = dataclass(frozen=True)(cls)


Send = Callable[[Message], None]


class Event(Message):
    """A line of events.jsonl. Its `kind` and the names of its fields are a stored format."""

    kind: ClassVar[str]

    def stored(self) -> dict[str, Any]:
        """Give the event as it is stored, but for its time."""
        return {"kind": self.kind} | vars(self)


class WorkerJoined(Event):
    """A worker has joined its gang's collective."""

    kind = "worker"

    rank: int
    backend: str
    gpu: str | None
    host: str
    pid: int
    device: str


class TrafficKnown(Event):
    """The gang has chosen its ways of sending. Each field is a `Protection`."""

    kind = "traffic"

    spark: str
    rendezvous: str
    gradients: str


class StepTaken(Event):
    """The weights were updated. Steps and epochs count from 1."""

    kind = "step"

    step: int
    epoch: int
    lr: float
    train_loss: float
    noise_scale: float | None = None
    logged: dict[str, float] | None = None  # what a user's step has returned, each name with `train_` before it

    def stored(self) -> dict[str, Any]:
        """Give the event as it is stored, with a noise scale only where one was measured."""
        given = {name: value for name, value in super().stored().items() if value is not None}
        logged: dict[str, float] = given.pop("logged", {})
        return given | logged


class BatchGrown(Event):
    """The steps after this one have a larger batch."""

    kind = "growth"

    step: int
    batch_size: int


class Validated(Event):
    """The model was measured on the validation split after a step."""

    kind = "validation"

    step: int
    metrics: dict[str, float]
    # The fields of its `Standing`.
    chance: str | None = None
    has_learned: bool = False


class StoppedEarly(Event):
    """The run ends after this step, because `patience` validations have brought no gain."""

    kind = "patience"

    step: int


class CheckpointWritten(Event):
    """A checkpoint is complete in storage."""

    kind = "checkpoint"

    step: int
    best_step: int | None


class AttemptStarted(Event):
    """The driver has cleared a gang to train."""

    kind = "attempt"

    attempt: int
    from_step: int


class TimesMeasured(Event):
    """Where each worker's time has gone in this attempt, as the driver knows it from the heartbeats."""

    kind = "times"

    workers: list[dict[str, float | str]]  # by rank: the "host", and a `Beat`'s times and micro-batches


class Interrupted(Event):
    """The driver has lost its gang."""

    kind = "interruption"

    reason: str
    rank: int | None


class Ended(Event):
    """The driver has left the run in a state: "succeeded", "stopped" or "failed"."""

    kind = "end"

    state: str
    error: str | None


class Notice(Message):
    """A sentence for the user. With `once`, it is shown once however many workers and attempts send it."""

    text: str
    once: bool = False


class Sharded(Message):
    """The gang has chosen how to shard. A smaller one than `fewest_workers` would not hold the state."""

    fewest_workers: int
    own_mb: float  # of the state, on each worker


class Evaluating(Message):
    """About so many samples of an evaluation are done."""

    done: int


class ComputingFeatures(Message):
    """About so many images have been through the frozen part of a pretrained model."""

    done: int
    total: int


class Beat(Message):
    """A worker's heartbeat. Its counts and times are totals since the worker started."""

    batches: int  # of training and of evaluation
    exchanges: int  # that it has reached
    busy_seconds: float  # in loading and computing its `micro_batches`
    micro_batches: int
    times: dict[str, float]  # "steps", and their seconds of "data", "compute" and "exchange"
    is_excused: bool  # whether it is waiting for storage or a checkpoint


class WriteRequest(Message):
    """Sending this blocks until the driver has stored all earlier events, and has seen that it still holds the run."""
