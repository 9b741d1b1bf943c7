"""Picks the cause out of a gang's failures. When one worker fails, its peers fail too, and often first."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping, Sequence

from sparkdl_sync.cluster.launch import advice, nccl_errors
from sparkdl_sync.errors import RunStoppedError, SparkdlError, UsageError, WorkerError, WorkerLostError
from sparkdl_sync.runs.events import Event

_PEER_ERROR = re.compile(
    r"HorovodInternalError|DistBackendError|DistNetworkError|gloo/transport|Connection (closed|reset) by peer"
)
_BROKEN_GPU = re.compile(r"uncorrectable (ECC|NVLink) error|unspecified launch failure")
_CONTAINER_MEMORY = re.compile(r"exceeding \w* ?memory limits|beyond .*memory limit|OOMKilled")
_SENT_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def is_consequence(failure: Event) -> bool:
    """Tell whether a failure may only mean that a peer has gone."""
    if nccl_errors.error_in(failure):
        return True
    return failure["kind"] == "raised" and bool(_PEER_ERROR.search(failure["summary"]))


def name(rank: int, hosts: Mapping[int, str]) -> str:
    return f"Worker {rank}" + (f" on {hosts[rank]}" if rank in hosts else "")


def cause(
    failures: Sequence[Event], hosts: Mapping[int, str], *, has_trained: bool = False, own_loop: bool = False
) -> SparkdlError:
    """Give the error to show, from the failures in the order that they arrived.

    `has_trained` says that this gang or an earlier one took a step, which shows that NCCL can work here.
    `own_loop` says that the workers ran a user's function.
    """
    failure = min(failures, key=_precedence)
    rank = failure["from"]
    who = name(rank, hosts)
    if failure["kind"] == "unlinked":
        return WorkerLostError(f"{who} was lost with its task, its executor or its host.", rank)
    if error := nccl_errors.error_in(failure):
        return _nccl_failure(failure, error, who, has_trained=has_trained, own_loop=own_loop)
    if failure["kind"] == "exited":
        return _exit(failure, who, rank)
    return _exception(failure, who, rank, own_loop=own_loop)


def with_launchers_reason(lost: WorkerLostError, error: Exception | None) -> Exception:
    """A task that vanishes says nothing, but whoever launched it may know why."""
    if error is None:
        return lost
    if _CONTAINER_MEMORY.search(str(error)):
        return WorkerError(f"{lost} Its container ran out of host memory. {advice.MORE_HOST_MEMORY}", lost.rank)
    if not isinstance(error, WorkerLostError):
        return error
    return WorkerLostError(f"{lost} {error}", lost.rank, crashed=lost.crashed or error.crashed)


def _precedence(failure: Event) -> int:
    """Rank a failure by how much it explains. The lowest is the cause."""
    if not is_consequence(failure):
        return 0 if failure["kind"] == "raised" else 1
    return 2 if nccl_errors.is_local_fault(failure) else 3


def _nccl_failure(failure: Event, error: str, who: str, *, has_trained: bool, own_loop: bool) -> WorkerError:
    """Judge an NCCL error that no other failure explains. A fault of the set-up would only come again."""
    rank = failure["from"]
    details = failure.get("traceback", error).rstrip()
    if advice.is_out_of_gpu_memory(error):
        return WorkerError(f"{who} {advice.for_exception(error, own_loop=own_loop)}\n{details}", rank)
    if _BROKEN_GPU.search(error):
        return WorkerLostError(f"{who} failed (rank {rank}):\n{details}", rank, crashed=True)
    if has_trained or not nccl_errors.is_local_fault(failure):
        return WorkerLostError(f"{who} lost its connection to the others:\n{details}", rank)
    message = f"{who} got an error from NCCL, though no worker was seen to die. {advice.CHECK_NCCL}\n{details}"
    return WorkerError(message, rank)


def _exit(failure: Event, who: str, rank: int) -> WorkerError:
    code = failure["code"]
    tail = f" Its last output:\n{failure['tail']}" if failure["tail"] else ""
    if failure["out_of_memory"]:
        return WorkerError(f"{who} ran out of host memory, and the kernel killed it. {advice.MORE_HOST_MEMORY}", rank)
    if code >= 0:
        return WorkerLostError(f"{who} exited with code {code} before it finished.{tail}", rank, crashed=True)
    known = {member.value: member.name for member in signal.Signals}
    message = f"{who} was killed by {known.get(-code, f'signal {-code}')}.{tail}"
    return WorkerLostError(message, rank, crashed=-code not in _SENT_SIGNALS)


def _exception(failure: Event, who: str, rank: int, *, own_loop: bool) -> SparkdlError:
    summary = failure["summary"]
    trace = failure["traceback"].rstrip()
    if failure["lost"]:
        return WorkerLostError(failure["message"], rank, crashed=failure.get("crashed", False))
    for kind in (UsageError, RunStoppedError):
        if failure["exit_code"] == kind.exit_code:
            return kind(failure["message"])
    if failure["exit_code"] is not None:
        return WorkerError(failure["message"], rank)
    if known := advice.for_exception(summary, own_loop=own_loop):
        return WorkerError(f"{who} {known}\n{trace}", rank)
    if is_consequence(failure):
        return WorkerLostError(f"{who} lost its connection to the others:\n{trace}", rank)
    message = f"{who} failed (rank {rank}):\n{trace}"
    return WorkerLostError(message, rank, crashed=True) if _BROKEN_GPU.search(summary) else WorkerError(message, rank)
