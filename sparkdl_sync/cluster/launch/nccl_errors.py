"""Recognises NCCL's errors, in each of the forms that torch and Horovod give them."""

from __future__ import annotations

import re

from sparkdl_sync.cluster.launch.control import Exited, Failure, Raised

_REMOTE_EXIT = "remote process exited"
# How the texts of ncclGetErrorString start.
_RESULT = (
    rf"(unhandled (cuda|system) error|internal error -|invalid (argument|usage)|{_REMOTE_EXIT}"
    r"|NCCL operation in progress|timeout|unknown result code)"
)
# Each must start the message, so that a user's error that only mentions NCCL is not taken for one.
_MESSAGES = (
    # torch's nccl2 back end, whose errors are plain RuntimeErrors.
    r".*\nNCCL Last Error: ",
    rf"NCCL (\w+ failed[\w ]*|Async Error): {_RESULT}",
    r"Failed to (initialize NCCL communicator|get NCCL unique ID)",
    r"(Watchdog caught collective operation timeout: )?NCCL operation (failed|timed out)",
    r"NCCL communicator was aborted",
    # torch's earlier back end, and torch.cuda.nccl.
    r"NCCL (error|timeout) in: ",
    rf"NCCL [Ee]rror( \d+)?: {_RESULT}",
    r"\[Rank \d+\] Watchdog caught collective operation timeout",
    # Horovod.
    rf"(nccl\w+ failed|NCCL async error): {_RESULT}",
)
_MESSAGE = f"({'|'.join(_MESSAGES)})"
_RAISED = re.compile(rf"(RuntimeError|DistBackendError|HorovodInternalError): {_MESSAGE}")
# The line that is printed before an abort: by nccl2's watchdog, by the earlier watchdog, and by a thread of Horovod's.
_ABORT = re.compile(
    rf"Aborting process on rank \d+ due to |watchdog thread terminated with exception: {_MESSAGE}|what\(\): +{_MESSAGE}"
)


def announces_abort(line: str) -> bool:
    """Tell whether a line of a worker's output says that it is being aborted for an error of NCCL's."""
    return bool(_ABORT.search(line))


def error_in(failure: Failure) -> str | None:
    """Give the text of the NCCL error that a worker raised or was aborted for, or None for any other failure."""
    if isinstance(failure, Raised) and _RAISED.match(failure.summary):
        return failure.summary
    return failure.nccl_abort if isinstance(failure, Exited) else None


def is_local_fault(failure: Failure) -> bool:
    """Tell whether a failure is an NCCL error that says more than that a peer has gone."""
    error = error_in(failure)
    return error is not None and _REMOTE_EXIT not in error
