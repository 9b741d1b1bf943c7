"""Runs the heavy steps of `prepare` on executors. Only names, sizes and counts come back to the driver."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pyspark import SparkContext
from pyspark.sql import SparkSession

from sparkdl_sync.cluster.launch.probe import unseen
from sparkdl_sync.cluster.spark import preflight
from sparkdl_sync.cluster.spark.connect import connect_session, map_through
from sparkdl_sync.cluster.spark.delta import read_delta
from sparkdl_sync.cluster.spark.mapping import map_on_executors
from sparkdl_sync.cluster.spark.session import spark_context
from sparkdl_sync.cluster.spark.slots import wait_for_slots
from sparkdl_sync.console import Progress
from sparkdl_sync.data.dataset import delta, table_formats
from sparkdl_sync.data.dataset.foreign import list_on_driver
from sparkdl_sync.data.ingest.index.tree import Tree
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location

T = TypeVar("T")
R = TypeVar("R")


def spark_uri(location: Location) -> str:
    """Without a scheme, Spark would take a local path for one on its default file system."""
    return f"{'s3a' if location.scheme == 's3' else location.scheme}://{location.authority}{location.path}"


class Executors:
    """A mapper whose Spark starts on first use, and lasts as long as `stack`. Tasks must see `paths`."""

    def __init__(
        self, stack: contextlib.ExitStack, master: str | None, paths: Sequence[Location], slots: int = 1
    ) -> None:
        self._slots = slots
        self._stack = stack
        self._master = master
        self._paths = paths
        self._context: SparkContext | None = None

    def start(self) -> SparkContext:
        if self._context is None:
            self._context = self._stack.enter_context(
                spark_context(self._master, self._slots, check=lambda s: preflight.check(s, None))
            )
            wait_for_slots(self._context, least=1)
        return self._context

    def keep_running(self) -> None:
        if not connect_session():
            self.start()

    def read_parquet(self, source: Location, tree: Tree | None = None) -> Any:
        """Give a DataFrame of the current rows at a path. `tree` is the path's listing, if there is one already."""
        tree = tree or list_on_driver(source)
        snapshot = delta.read_snapshot(tree) if table_formats.identify(tree) is table_formats.DELTA else None
        session = connect_session() or SparkSession.getActiveSession() or SparkSession(self.start())
        if snapshot is None:
            return session.read.parquet(spark_uri(source))
        return read_delta(session, spark_uri(source), snapshot)

    def materialized(
        self, folder: Location, shape: tuple[int | None, ...]
    ) -> contextlib.AbstractContextManager[object]:
        from sparkdl_sync.cluster.spark.petastorm_writer import materialized

        return materialized(self.start(), folder, shape)

    def map(
        self, title: str, unit: str, function: Callable[[T], R], items: Sequence[T], weight: Callable[[T], int]
    ) -> list[R]:
        paths = self._paths

        def checked(item: T) -> R:
            if problems := unseen(paths):
                raise UsageError("\n".join(problems))
            return function(item)

        # A task costs tens of milliseconds, so light items share one.
        total = sum(map(weight, items))
        if session := connect_session():
            return map_through(session, checked, items, len(items) if total > len(items) else 64)
        context = self.start()
        tasks = len(items) if total > len(items) else 8 * context.defaultParallelism
        with Progress(title, total, unit) as progress:
            return map_on_executors(context, checked, items, tasks, weight, progress.update)
