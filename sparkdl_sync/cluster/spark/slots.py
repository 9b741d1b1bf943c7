"""Waits for task slots. Spark itself would take ten minutes to refuse a gang that is too large."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from py4j.protocol import Py4JError
from pyspark import SparkContext

from sparkdl_sync.cluster.launch.hardware import host_gpus
from sparkdl_sync.cluster.launch.launcher import SAY_SECONDS, Request
from sparkdl_sync.cluster.spark import preflight, yarn
from sparkdl_sync.cluster.spark.private import is_running, slots_now
from sparkdl_sync.cluster.spark.resources import WAIT, Executor, Settings, is_dynamic, is_local, wait_seconds
from sparkdl_sync.cluster.spark.session import settings_of
from sparkdl_sync.console import count, say
from sparkdl_sync.errors import UsageError

_MAX_DEFAULT_CPU_WORKERS = 4


def most_workers(context: SparkContext, request: Request) -> int:
    """Choose the size of a gang, if there turns out to be room for it.

    By default that is every slot of a cluster. On one machine it is every GPU, or a few workers that share the cores.
    """
    if request.workers and request.least and is_local(context.master):
        return max(request.least, min(int(request.workers), slots_now(context)))
    if request.workers:
        return int(request.workers)
    if is_local(context.master):
        gpus = 0 if request.device == "cpu" else len(host_gpus())
        usual = gpus or (request.most if request.fill else _MAX_DEFAULT_CPU_WORKERS)
        return min(request.most, max(request.least or 1, min(slots_now(context), usual)))
    if context.master == "yarn":
        return preflight.planned_workers(settings_of(context), request)
    return request.most


def wait_for_slots(
    context: SparkContext,
    least: int,
    most: int = 1,
    on_wait: Callable[[], None] = lambda: None,
    grace: float = 0,
    unusable: Callable[[], int] = lambda: 0,
) -> int:
    """Wait for `least` slots, and then `grace` seconds for `most`. Give how many of `most` there are.

    `unusable` gives the number of the cluster's slots that do not count.
    """
    if is_local(context.master):
        if slots_now(context) < least:
            raise UsageError(
                f"{least} workers must run at once, and the master {context.master} has "
                f"{count(slots_now(context), 'slot')}. Use the master local[{least}], or fewer workers."
            )
        return min(most, slots_now(context))
    settings = settings_of(context)
    if is_dynamic(settings):
        return most  # Executors come only once there are tasks.
    limit = wait_seconds(settings)
    started = time.monotonic()
    last_said = started
    last_too_few = started
    while (slots := max(0, _slots_if_running(context) - unusable())) < most:
        now = time.monotonic()
        if slots >= least and (now - last_too_few >= grace or now - started > limit):
            break
        if slots < least:
            last_too_few = now
            if now - started > limit:
                raise UsageError(
                    f"Gave up after {limit:g} s: {_awaited(settings, slots, least)} "
                    f"Ask for less, or wait longer with --wait ({WAIT})."
                )
            if now - last_said > SAY_SECONDS:
                last_said = now
                say(f"Waiting, for up to {limit - (now - started):.0f} s more: {_awaited(settings, slots, least)}")
        on_wait()
        time.sleep(0.1)
    return min(most, slots)


def _slots_if_running(context: SparkContext) -> int:
    if is_running(context):
        with contextlib.suppress(Py4JError, ConnectionError):
            return slots_now(context)
    raise UsageError(
        "Spark ended while waiting for executors, which happens when they keep failing to start. With GPUs, check "
        "that nvidia-smi works in a container and shows as many as spark.executor.resource.gpu.amount. "
        "The executors' logs have the reason (yarn logs -applicationId ID)."
    )


def _awaited(settings: Settings, slots: int, workers: int) -> str:
    return f"{slots} of {count(workers, 'task slot')} are ready.{asked_for(settings)}"


def asked_for(settings: Settings) -> str:
    """Say what a YARN queue is asked for and what is free, in sentences with a leading space."""
    if settings["spark.master"] != "yarn":
        return ""
    free = yarn.free_now(yarn.read_capacity(preflight.job_hadoop_settings(settings)))
    queue = settings.get("spark.yarn.queue", "default")
    return f" The queue {queue} is asked for executors with {Executor.of(settings)} each.{free}"
