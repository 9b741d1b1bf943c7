"""Getting a gang from Spark, and running a user's function on one."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import numbers
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.launcher import Launcher, Request
from sparkdl_sync.cluster.launch.supervisor import USER_ENTRY
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.console import say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.events import Event
from sparkdl_sync.storage import PathLike, locate
from sparkdl_sync.worker.jobs import FunctionJob

T = TypeVar("T")


GangSource = Callable[[Request], AbstractContextManager[Launcher]]


def on_spark(master: str | None) -> GangSource:
    @contextlib.contextmanager
    def launcher(request: Request) -> Iterator[Launcher]:
        from sparkdl_sync.cluster.spark import preflight
        from sparkdl_sync.cluster.spark.barrier import BarrierLauncher
        from sparkdl_sync.cluster.spark.connect import ConnectLauncher
        from sparkdl_sync.cluster.spark.private import connect_session
        from sparkdl_sync.cluster.spark.session import spark_context

        if session := connect_session():
            yield ConnectLauncher(session, request)
            return
        with spark_context(
            master, request.workers or request.least or 1, lambda settings: preflight.check(settings, request)
        ) as context:
            yield BarrierLauncher(context, request)

    return launcher


def check_request(workers: int | None, backend: str) -> None:
    if workers is not None and (not isinstance(workers, numbers.Integral) or workers < 1):
        raise UsageError(f"workers is {workers!r}; use a whole number, 1 or more.")
    # Under spark-submit or a user's session, executors may have packages that the driver lacks.
    same_python = "pyspark" not in sys.modules and "PYSPARK_PYTHON" not in os.environ
    same_python = same_python and "PYSPARK_GATEWAY_PORT" not in os.environ
    if backend == "horovod" and same_python and importlib.util.find_spec("horovod") is None:
        raise UsageError("Horovod is not installed. Run `sparkdl-sync install-horovod`, or set backend=torch.")


def show_output(event: Event) -> None:
    # Every survivor of a lost worker prints this. The driver reports the cause instead.
    if event["kind"] == "output" and "Horovod background loop uncaught exception" not in event["text"]:
        say(f"[rank {event['from']}] {event['text']}")
    elif event["kind"] == "notice":
        say(event["text"])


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
        return run_gang(launcher, USER_ENTRY, job, show_output)


def _as_program(source: bytes, path: str, words: list[str]) -> Any:
    sys.argv = [path, *words]
    sys.path.insert(0, os.path.dirname(path))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    try:
        exec(compile(source, path, "exec"), main.__dict__)
    except SystemExit as stop:
        if stop.code:
            raise
