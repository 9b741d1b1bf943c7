"""Runs a user's own function or script on a gang."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.driver.gangs import check_request, on_spark
from sparkdl_sync.errors import UsageError
from sparkdl_sync.report.terminal import show_output
from sparkdl_sync.storage import PathLike, locate
from sparkdl_sync.worker.jobs import FunctionJob

T = TypeVar("T")


def run(
    fn: Callable[..., T] | PathLike,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    workers: int | None = None,
    backend: str = "auto",
    device: str = "auto",
    master: str | None = None,
) -> list[T]:
    """Call `fn(*args, **kwargs)` in every worker of a gang, and give the results by rank.

    `fn` may be the path of a script instead, which runs as a program with `args` as its arguments.

    The back end is initialised before the call: `horovod.torch`, or `torch.distributed` with
    `backend="torch"` or where Horovod is not installed. A worker sees only its own GPU, as `"cuda"`.
    An exception in any worker ends the gang, and is raised as WorkerError with its traceback.
    """
    if isinstance(fn, (str, os.PathLike)):
        script = locate(fn)
        if not script.exists() or script.is_dir():
            raise UsageError(f"There is no script {script}.{script.suggestion()}")
        fn = functools.partial(_as_program, script.read(), script.path, [str(word) for word in args])
        args = ()
    if not callable(fn):
        raise UsageError(f"run needs a function, not a {type(fn).__name__}. Write run(main), not run(main()).")
    validate({"backend": backend, "device": device})
    check_request(workers, backend)
    with on_spark(master)(Request(workers, sys.maxsize, device)) as launcher:
        job = FunctionJob(fn, args, kwargs or {}, backend)
        return run_gang(launcher, job, show_output)


def _as_program(source: bytes, path: str, words: list[str]) -> Any:
    """Run a script as Python would run it from the command line."""
    sys.argv = [path, *words]
    sys.path.insert(0, os.path.dirname(path))
    main = types.ModuleType("__main__")
    main.__file__ = path
    sys.modules["__main__"] = main
    try:
        exec(compile(source, path, "exec"), main.__dict__)
    except SystemExit as stop:
        if stop.code:
            raise
