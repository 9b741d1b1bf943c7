"""Runs a function over items on the executors, and reports progress."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

from py4j.protocol import Py4JError
from pyspark import SparkContext
from pyspark.errors import PySparkException

from sparkdl_sync.cluster.spark.job_errors import explain
from sparkdl_sync.errors import SparkdlError

T = TypeVar("T")
R = TypeVar("R")


def map_on_executors(
    context: SparkContext,
    function: Callable[[T], R],
    items: Sequence[T],
    tasks: int,
    weight: Callable[[T], int],
    on_progress: Callable[[int], None],
) -> list[R]:
    """Call a function on each item, and give the results in order. Progress is the summed weight of those done."""
    done = context.accumulator(0)
    group = f"sparkdl-sync-{uuid.uuid4().hex[:8]}"

    def apply(item: T) -> R | SparkdlError:
        try:
            result = function(item)
        except SparkdlError as error:
            return error  # Bad input stays bad, so Spark need not try again.
        done.add(weight(item))
        return result

    def collect() -> list[R | SparkdlError]:
        context.setJobGroup(group, "sparkdl-sync: prepare", interruptOnCancel=True)
        return context.parallelize(items, max(1, min(tasks, len(items)))).map(apply).collect()

    with futures.ThreadPoolExecutor(1) as pool:
        job = pool.submit(collect)
        try:
            while not futures.wait([job], timeout=0.2).done:
                on_progress(done.value)
        except BaseException:
            context.cancelJobGroup(group)
            raise
    try:
        outcomes = job.result()
    except (Py4JError, PySparkException) as error:
        raise explain(error) from None
    results = []
    for outcome in outcomes:
        if isinstance(outcome, SparkdlError):
            raise outcome
        results.append(outcome)
    return results
