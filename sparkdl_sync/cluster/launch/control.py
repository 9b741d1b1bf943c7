"""The messages by which a driver, its tasks and their workers run an attempt. None of them is stored."""

from __future__ import annotations

from dataclasses import field
from typing import Any

from sparkdl_sync.runs.messages import Message


class Findings(Message):
    """What a task has found out about its host, before its worker starts."""

    rank: int
    host: str
    address: str
    interface: str
    cores: int
    gpus: list[str]
    versions: dict[str, str | None]  # of Python and of packages; None for one that is not installed
    path_problems: list[str]
    unreachable_peers: list[str]
    # The next four are found only for a worker that is to compute on its GPU.
    cuda_report: dict[str, Any] | None = None
    mig_gpus: list[str] = field(default_factory=list)  # those of `gpus` that are in MIG mode
    visible_gpus: list[str] = field(default_factory=list)  # all that nvidia-smi shows to the task
    sets_p2p: bool = False  # whether the user has set NCCL_P2P_DISABLE
    executor: str = ""  # as in TaskResources
    expiry: tuple[float, str] | None = None  # of its credentials for a secured HDFS, as in `credentials.Expiry`


class Cleared(Message):
    """The preflight has passed, and the workers are about to start. This message never leaves the driver."""

    findings: list[Findings]  # by rank


class Proceed(Message):
    """The driver lets a task start its worker.

    It names no variables of the environment, because whoever could set those could run code in the worker.
    """

    disable_p2p: bool = False  # whether NCCL is to do without peer access, unless the user has said otherwise


class Start(Message):
    """A task gives its worker the placement and the job, each pickled and in base 64."""

    placement: str
    job: str


class Output(Message):
    """A line that a worker printed."""

    rank: int
    text: str


class WriteAllowed(Message):
    """The driver's answer to a `WriteRequest`."""


class Frozen(Message):
    """A signal has stopped the worker."""


class StackRequest(Message):
    """The driver asks a task for its worker's Python stack."""


class Stack(Message):
    """A task's answer to a `StackRequest`. It is empty if the worker gave none."""

    text: str


class Returned(Message):
    """The job is done in one worker."""

    value: str  # as `results.dump` gives it


class Raised(Message):
    """The job raised an exception in one worker."""

    rank: int
    message: str
    summary: str  # the exception's class and its message
    traceback: str
    error_kind: str | None = None  # of one of our own errors
    crashed: bool = False  # as in WorkerLostError


class Exited(Message):
    """The worker's process has ended."""

    rank: int
    code: int  # negative for a signal
    last_output: str = ""
    out_of_memory: bool = False
    nccl_abort: str | None = None  # the line in which it said that it aborts for an error of NCCL's


class Disconnected(Message):
    """A task's link to the driver has ended."""

    rank: int


# Each of these is a failure unless the worker has returned before.
Failure = Raised | Exited | Disconnected
