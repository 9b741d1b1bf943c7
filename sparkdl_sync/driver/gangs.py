"""Gets a gang from Spark."""

from __future__ import annotations

import contextlib
import importlib.util
import numbers
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from sparkdl_sync.cluster.launch.launcher import Launcher, Request
from sparkdl_sync.errors import UsageError

# It takes a request, and provides a launcher for the length of a `with` block.
GangSource = Callable[[Request], AbstractContextManager[Launcher]]


def on_spark(master: str | None) -> GangSource:
    """Give a source of gangs on the user's Spark session, or on one of our own if there is none."""

    @contextlib.contextmanager
    def launcher(request: Request) -> Iterator[Launcher]:
        from sparkdl_sync.cluster.spark import connect, preflight
        from sparkdl_sync.cluster.spark.barrier import BarrierLauncher
        from sparkdl_sync.cluster.spark.gang_settings import for_gang
        from sparkdl_sync.cluster.spark.ordinary import OrdinaryLauncher
        from sparkdl_sync.cluster.spark.private import connect_session
        from sparkdl_sync.cluster.spark.resources import STAND_INS, is_dynamic, is_on
        from sparkdl_sync.cluster.spark.session import settings_of, spark_context

        if session := connect_session():
            yield connect.launcher_for(session, request)
            return
        slots = request.workers or request.least or 1
        with spark_context(master, slots, lambda given: preflight.check(for_gang(given, request), request)) as context:
            settings = for_gang(settings_of(context), request)
            if request.gpus and not is_on(settings, STAND_INS):
                request = replace(request, device="cuda")
            kind = OrdinaryLauncher if is_dynamic(settings) else BarrierLauncher
            with contextlib.closing(kind(context, request, settings)) as on_context:
                yield on_context

    return launcher


def with_gpus(gangs: GangSource, gpus: int | None, device: str) -> GangSource:
    """Give each worker so many GPUs, or with None what the session gives a task."""
    if gpus is None:
        return gangs
    if isinstance(gpus, bool) or not isinstance(gpus, numbers.Integral) or gpus < 0:
        raise UsageError(f"gpus_per_worker is {gpus!r}; use a whole number, 0 or more.")
    if device == ("cpu" if gpus else "cuda"):
        raise UsageError(f"gpus_per_worker={gpus} does not go with device={device}. Leave one of them out.")
    return lambda request: gangs(replace(request, gpus=int(gpus), device=request.device if gpus else "cpu"))


def check_request(workers: int | None, backend: str) -> None:
    """Refuse a number of workers or a back end that cannot work, before Spark is started."""
    if workers is not None and (not isinstance(workers, numbers.Integral) or workers < 1):
        raise UsageError(f"workers is {workers!r}; use a whole number, 1 or more.")
    # Under spark-submit or a user's session, executors may have packages that the driver lacks.
    has_spark_variables = "PYSPARK_PYTHON" in os.environ or "PYSPARK_GATEWAY_PORT" in os.environ
    same_python = "pyspark" not in sys.modules and not has_spark_variables
    if backend == "horovod" and same_python and importlib.util.find_spec("horovod") is None:
        raise UsageError("Horovod is not installed. Run `sparkdl-sync install-horovod`, or set backend=torch.")
