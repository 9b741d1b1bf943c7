"""Gets a gang from Spark."""

from __future__ import annotations

import contextlib
import importlib.util
import numbers
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from sparkdl_sync.cluster.launch.launcher import Launcher, Request
from sparkdl_sync.errors import UsageError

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
