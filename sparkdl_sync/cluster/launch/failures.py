"""Picks the cause out of a gang's failures, and names its fix.

When one worker fails, its peers fail too, and often first.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping, Sequence

from sparkdl_sync.cluster.launch import nccl_errors
from sparkdl_sync.cluster.launch.control import Disconnected, Exited, Failure, Raised
from sparkdl_sync.engine.comm.network import INTERFACE
from sparkdl_sync.errors import (
    DivergedError,
    GpuError,
    LaunchError,
    RunStoppedError,
    SparkdlError,
    UsageError,
    WorkerError,
    WorkerLostError,
)

# Other programs' errors have no kind, and can be told only by their words.
_PEER_ERROR = re.compile(
    r"HorovodInternalError|DistBackendError|DistNetworkError|RendezvousError|gloo/transport"
    r"|Connection (closed|reset) by peer"
)
_HARDWARE_FAULT = re.compile(r"uncorrectable (ECC|NVLink) error|is/are busy or unavailable")
# A faulty kernel also gives a launch failure.
_BROKEN_GPU = re.compile(rf"{_HARDWARE_FAULT.pattern}|unspecified launch failure")
# These are a worker's own words for a GPU that has failed since its task last looked.
_UNUSABLE_GPU = re.compile(r"was given \S+, but torch \S+ cannot use it")
_CONTAINER_MEMORY = re.compile(r"exceeding \w* ?memory limits|beyond .*memory limit|OOMKilled")
# A worker that dies of one of these was ended by someone, and has not crashed.
_SENT_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_GPU_MEMORY = re.compile(r"^OutOfMemoryError|(CUDA|Cuda failure).*out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED")
_HOST_MEMORY = re.compile(r"^\w*MemoryError|can(not|'t) allocate memory|std::bad_alloc", re.IGNORECASE)
_NONDETERMINISTIC = re.compile(r"^RuntimeError: (?P<operation>.+?) does not have a deterministic implementation")
_TWO_DEVICES = "Expected all tensors to be on the same device"

_MORE_HOST_MEMORY = (
    "Raise --memory-per-worker (spark.executor.memoryOverhead), or lower loader.memory_mb or loader.prefetch_mb, "
    "or on CPUs set shard=all or start a run with a smaller micro_batch."
)
_CHECK_NCCL = (
    "Look at NCCL's warnings in the workers' output; NCCL_DEBUG=INFO gives more. The usual causes are GPUs on one "
    "host that cannot open each other (try NCCL_P2P_DISABLE=1), too small a /dev/shm (try NCCL_SHM_DISABLE=1), "
    f"and the wrong network (set {INTERFACE}, or try NCCL_IB_DISABLE=1). "
    "On a cluster, set a variable with --conf spark.executorEnv.NAME=VALUE."
)
_LESS_GPU_MEMORY = (
    "First try cuda_graph=false or, for a large model, shard=all. Neither changes the result. A smaller micro_batch or "
    "image.size frees more, and batch_size can stay. Either defines another result, and so needs a new run folder; "
    "init_from can carry the weights over."
)


def is_consequence(failure: Failure) -> bool:
    """Tell whether a failure may only mean that a peer has gone."""
    if nccl_errors.error_in(failure):
        return True
    return isinstance(failure, Raised) and bool(_PEER_ERROR.search(failure.summary))


def is_hardware_fault(text: str) -> bool:
    """Tell whether an error's words put the fault in a GPU, and not in the code that ran on it."""
    return bool(_HARDWARE_FAULT.search(text))


def worker_name(rank: int, hosts: Mapping[int, str]) -> str:
    """Name a worker at the start of a sentence, with its host if that is known."""
    return f"Worker {rank} on {hosts[rank]}" if rank in hosts else f"Worker {rank}"


def cause(
    failures: Sequence[Failure], hosts: Mapping[int, str], *, has_trained: bool = False, own_loop: bool = False
) -> SparkdlError:
    """Give the error to show, from the failures in the order that they arrived.

    `has_trained` says that this gang or an earlier one took a step, which shows that NCCL can work here.
    `own_loop` says that the workers ran a user's function.
    """
    failure = min(failures, key=_precedence)
    who = worker_name(failure.rank, hosts)
    if isinstance(failure, Disconnected):
        return WorkerLostError(f"{who} was lost with its task, its executor or its host.", failure.rank)
    if error := nccl_errors.error_in(failure):
        return _explain_nccl(failure, error, who, has_trained=has_trained, own_loop=own_loop)
    if isinstance(failure, Exited):
        return _explain_exit(failure, who)
    if failure.error_kind is not None:
        return _own_error(failure)
    return _explain_exception(failure, who, own_loop=own_loop)


def with_launchers_reason(lost: WorkerLostError, error: Exception | None) -> Exception:
    """Add the launcher's error to a loss. A task that vanishes says nothing, but its launcher may know why."""
    if error is None or error is lost:
        return lost
    if isinstance(error, LaunchError) and lost.rank is None:
        return lost  # The driver gave the attempt up, and a late task found its hub closed.
    if _CONTAINER_MEMORY.search(str(error)):
        return WorkerError(f"{lost} Its container ran out of host memory. {_MORE_HOST_MEMORY}", lost.rank)
    if not isinstance(error, WorkerLostError):
        return error
    return WorkerLostError(f"{lost} {error}", lost.rank, crashed=lost.crashed or error.crashed)


def _precedence(failure: Failure) -> int:
    """Rank a failure by how much it explains. The lowest is the cause."""
    if not is_consequence(failure):
        return 0 if isinstance(failure, Raised) else 1
    return 2 if nccl_errors.is_local_fault(failure) else 3


def _explain_nccl(failure: Failure, error: str, who: str, *, has_trained: bool, own_loop: bool) -> WorkerError:
    """Judge an NCCL error that no other failure explains. A fault of the set-up would only come again."""
    rank = failure.rank
    details = failure.traceback.rstrip() if isinstance(failure, Raised) else error
    if _GPU_MEMORY.search(error):
        return WorkerError(f"{who} {_known_fix(error, own_loop=own_loop)}\n{details}", rank)
    if _BROKEN_GPU.search(error):
        return WorkerLostError(f"{who} failed (rank {rank}):\n{details}", rank, crashed=True)
    if has_trained or not nccl_errors.is_local_fault(failure):
        return WorkerLostError(f"{who} lost its connection to the others:\n{details}", rank)
    message = f"{who} got an error from NCCL, though no worker was seen to die. {_CHECK_NCCL}\n{details}"
    return WorkerError(message, rank)


def _explain_exit(failure: Exited, who: str) -> WorkerError:
    rank = failure.rank
    output = f" Its last output:\n{failure.last_output}" if failure.last_output else ""
    if failure.out_of_memory:
        return WorkerError(f"{who} ran out of host memory, and the kernel killed it. {_MORE_HOST_MEMORY}", rank)
    if failure.code >= 0:
        return WorkerLostError(f"{who} exited with code {failure.code} before it finished.{output}", rank, crashed=True)
    number = -failure.code
    names = {member.value: member.name for member in signal.Signals}
    name = names.get(number, f"signal {number}")
    return WorkerLostError(f"{who} was killed by {name}.{output}", rank, crashed=number not in _SENT_SIGNALS)


def _own_error(failure: Raised) -> SparkdlError:
    """Rebuild an error that we raised on purpose. Its message says all, so it is shown with no traceback."""
    match failure.error_kind:
        case UsageError.kind if _UNUSABLE_GPU.search(failure.message):
            return GpuError(failure.message, failure.rank)
        case UsageError.kind:
            return UsageError(failure.message)
        case RunStoppedError.kind:
            return RunStoppedError(failure.message)
        case DivergedError.kind:
            return DivergedError(failure.message, failure.rank)
        case WorkerLostError.kind:
            return WorkerLostError(failure.message, failure.rank, crashed=failure.crashed)
    return WorkerError(failure.message, failure.rank)


def _explain_exception(failure: Raised, who: str, *, own_loop: bool) -> WorkerError:
    rank = failure.rank
    trace = failure.traceback.rstrip()
    if known_fix := _known_fix(failure.summary, own_loop=own_loop):
        return WorkerError(f"{who} {known_fix}\n{trace}", rank)
    if is_consequence(failure):
        return WorkerLostError(f"{who} lost its connection to the others:\n{trace}", rank)
    message = f"{who} failed (rank {rank}):\n{trace}"
    if _BROKEN_GPU.search(failure.summary):
        return WorkerLostError(message, rank, crashed=True)
    return WorkerError(message, rank)


def _known_fix(summary: str, *, own_loop: bool) -> str | None:
    """Say what a worker did and how to mend it, in words that follow its name, or give None for an unknown error.

    With `own_loop` the worker ran a user's function, to which a run's settings do not apply.
    """
    if _GPU_MEMORY.search(summary):
        fix = "Use smaller batches or a smaller model." if own_loop else _LESS_GPU_MEMORY
        return f"ran out of GPU memory. {fix}"
    if _HOST_MEMORY.search(summary):
        return f"ran out of host memory. {_MORE_HOST_MEMORY}"
    if match := _NONDETERMINISTIC.search(summary):
        demand = "torch.use_deterministic_algorithms(True)" if own_loop else "exact=true (in a new run folder)"
        return (
            f"called {match['operation']}, for which torch has no deterministic implementation. "
            f"Replace the layer that uses it, drop {demand}, or set device=cpu, where most operations have one."
        )
    if _TWO_DEVICES in summary:
        return (
            "mixed tensors from two devices. Register a tensor that a model keeps as a buffer (register_buffer), "
            "so that it moves with the model. In a loss, move it with .to(outputs.device)."
        )
    return None
