"""Runs the heavy steps of `prepare` and `predict` on executors, and reads tables through Spark."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from pyspark import SparkContext
from pyspark.sql import DataFrame, SparkSession

from sparkdl_sync.cluster.launch.probe import unseen
from sparkdl_sync.cluster.spark import preflight
from sparkdl_sync.cluster.spark.connect import map_through
from sparkdl_sync.cluster.spark.delta import read_delta
from sparkdl_sync.cluster.spark.mapping import map_on_executors
from sparkdl_sync.cluster.spark.private import connect_session
from sparkdl_sync.cluster.spark.session import spark_context
from sparkdl_sync.cluster.spark.slots import wait_for_slots
from sparkdl_sync.console import Progress
from sparkdl_sync.dataset.foreign import list_on_driver
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources import delta, table_formats
from sparkdl_sync.sources.index.tree import Listing
from sparkdl_sync.storage import Location

T = TypeVar("T")
R = TypeVar("R")
_FORMAT_NAMES = {"orc": "ORC", "json": "JSON Lines, with one object on each line"}


def spark_uri(location: Location) -> str:
    """Spell a path for Spark, which would take one without a scheme to be on its default file system."""
    return f"{'s3a' if location.scheme == 's3' else location.scheme}://{location.authority}{location.path}"


class Executors:
    """The executors of a Spark that starts on first use and lasts as long as `stack`. Tasks must see `paths`."""

    def __init__(
        self, stack: contextlib.ExitStack, master: str | None, paths: Sequence[Location], slots: int = 1
    ) -> None:
        self._slots = slots
        self._stack = stack
        self._master = master
        self._paths = paths
        self._context: SparkContext | None = None

    def start(self) -> SparkContext:
        """Give the context, once it has a slot."""
        if self._context is None:
            self._context = self._stack.enter_context(
                spark_context(self._master, self._slots, check=lambda settings: preflight.check(settings, None))
            )
            wait_for_slots(self._context, least=1)
        return self._context

    def keep_running(self) -> None:
        """Start Spark now, unless Spark Connect is in use, so that what follows shares it."""
        if not connect_session():
            self.start()

    def read_parquet(self, source: Location, tree: Listing | None = None) -> DataFrame:
        """Give a DataFrame of the current rows at a path. `tree` is the path's listing, if there is one already."""
        tree = tree or list_on_driver(source)
        snapshot = delta.read_snapshot(tree) if table_formats.identify(tree) is table_formats.DELTA else None
        session = self.session()
        if snapshot is None:
            return session.read.parquet(spark_uri(source))
        return read_delta(session, spark_uri(source), snapshot)

    def read(self, source: Location, kind: str) -> DataFrame:
        """Give a DataFrame of "orc" or of "json", which is JSON Lines."""
        try:
            return self.session().read.format(kind).option("mode", "FAILFAST").load(spark_uri(source))
        except Exception as error:
            reason = " ".join(str(error).partition("\n\tat ")[0].split())[-400:]
            raise UsageError(f"Spark cannot read {source} as {_FORMAT_NAMES[kind]}: {reason}") from None

    def session(self) -> SparkSession:
        """Give the user's session, or one on our own context."""
        session: SparkSession = connect_session() or SparkSession.getActiveSession() or SparkSession(self.start())
        return session

    def materialized(
        self, folder: Location, shape: tuple[int | None, ...]
    ) -> contextlib.AbstractContextManager[object]:
        """Give a block after which Petastorm itself has described the split in `folder`."""
        from sparkdl_sync.cluster.spark.petastorm_writer import materialized

        return materialized(self.start(), folder, shape)

    def map(
        self, title: str, unit: str, function: Callable[[T], R], items: Sequence[T], weight: Callable[[T], int]
    ) -> list[R]:
        """Call a function on each item, and give the results in order. Progress counts the items' weights."""
        paths = self._paths

        def checked(item: T) -> R:
            if problems := unseen(paths):
                raise UsageError("\n".join(problems))
            return function(item)

        total = sum(map(weight, items))
        # A task costs tens of milliseconds, so light items share one.
        are_light = total <= len(items)
        if session := connect_session():
            return map_through(session, checked, items, 64 if are_light else len(items))
        context = self.start()
        tasks = 8 * context.defaultParallelism if are_light else len(items)
        with Progress(title, total, unit) as progress:
            return map_on_executors(context, checked, items, tasks, weight, progress.update)
