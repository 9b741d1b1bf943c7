"""Runs a user's own function or script on a gang."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.driver.gangs import check_request, on_spark, with_gpus
from sparkdl_sync.driver.own_loops import run_own_loop
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.scripts import Script
from sparkdl_sync.schedule import memory
from sparkdl_sync.storage import PathLike, locate
from sparkdl_sync.worker.jobs import FunctionJob

T = TypeVar("T")


def run(
    fn: Callable[..., T] | PathLike,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    workers: int | None = None,
    gpus_per_worker: int | None = None,
    run: PathLike | None = None,
    retries: int | None = None,
    backend: str = "auto",
    device: str = "auto",
    master: str | None = None,
) -> list[T]:
    """Call `fn(*args, **kwargs)` in every worker of a gang, and give the results by rank.

    `fn` may be the path of a script instead, which runs as a program with `args` as its arguments.

    The back end is initialised before the call: `horovod.torch`, or `torch.distributed` with
    `backend="torch"` or where Horovod is not installed. A worker sees only its own GPU, as `"cuda"`.
    An exception in any worker ends the gang, and is raised as WorkerError with its traceback.

    Args:
        run: A folder for the status and each rank's log. The code then runs in its `work/`, whose files survive.
        retries: How often a lost gang is launched again. By default 3 times with `run`, and otherwise never.
        gpus_per_worker: Under dynamic allocation, the GPUs that each worker holds for the length of this call.
    """
    if isinstance(args, (str, bytes)):
        raise UsageError(f"args is one text. Give a list of words, as in args={args.split()!r}.")
    function: Any = fn
    if isinstance(fn, (str, os.PathLike)):
        if kwargs:
            raise UsageError('A script takes no kwargs. Give its options in args, as in args=["--epochs", 5].')
        function = Script.read(locate(fn), args)
        args = ()
        backend = "torch" if backend == "auto" and function.is_for_torchrun else backend
    if not callable(function):
        raise UsageError(f"run needs a function, not a {type(fn).__name__}. Write run(main), not run(main()).")
    validate({"backend": backend, "device": device})
    check_request(workers, backend)
    gangs = with_gpus(on_spark(master), gpus_per_worker, device)
    request = Request(workers, sys.maxsize, device, usual_mb=memory.OWN_LOOP_MB)
    folder = None if run is None else RunFolder(locate(run))
    return run_own_loop(FunctionJob(function, args, kwargs or {}, backend), request, gangs, folder, retries)
