"""Runs the heavy steps of `prepare` and `predict` on executors, and reads tables through Spark."""

from __future__ import annotations

import contextlib
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any, TypeVar

import cloudpickle
from py4j.protocol import Py4JError
from pyspark import SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from sparkdl_sync.cluster.launch.probe import unseen
from sparkdl_sync.cluster.spark import preflight
from sparkdl_sync.cluster.spark.delta import read_delta
from sparkdl_sync.cluster.spark.job_errors import explain
from sparkdl_sync.cluster.spark.nanoseconds import read_parquet
from sparkdl_sync.cluster.spark.private import connect_session
from sparkdl_sync.cluster.spark.session import spark_context
from sparkdl_sync.cluster.spark.slots import wait_for_slots
from sparkdl_sync.console import Progress
from sparkdl_sync.dataset.foreign import list_on_driver
from sparkdl_sync.errors import SparkdlError, UsageError
from sparkdl_sync.sources import delta, table_formats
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

    def read_parquet(self, source: Location) -> DataFrame:
        """Give a DataFrame of the current rows at a path."""
        tree = list_on_driver(source)
        snapshot = delta.read_snapshot(tree) if table_formats.identify(tree) is table_formats.DELTA else None
        session = self.session()
        if snapshot is not None:
            return read_delta(session, spark_uri(source), snapshot)
        return read_parquet(session, spark_uri(source), tree)

    def read(self, source: Location, kind: str) -> DataFrame:
        """Give a DataFrame of "orc" or of "json", which is JSON Lines."""
        try:
            return self.session().read.format(kind).option("mode", "FAILFAST").load(spark_uri(source))
        except Exception as error:
            reason = " ".join(str(error).partition("\n\tat ")[0].split())[-400:]
            if "FAILFAST" in reason:  # Spark advises an option of its own reader.
                reason = "a line is not a whole object. Is the file cut short?"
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

        def checked(item: T) -> Any:
            if problems := unseen(paths):
                return UsageError("\n".join(problems))
            try:
                return function(item)
            except SparkdlError as error:
                return error  # Bad input stays bad, so Spark need not try again.

        total = sum(map(weight, items))
        # A task costs tens of milliseconds, so light items share one.
        are_light = total <= len(items)
        if session := connect_session():
            results = _map_through_connect(session, checked, items, 64 if are_light else len(items))
        else:
            context = self.start()
            tasks = 8 * context.defaultParallelism if are_light else len(items)
            with Progress(title, total, unit) as progress:
                results = _map_on_executors(context, checked, items, tasks, weight, progress.update)
        for result in results:
            if isinstance(result, SparkdlError):
                raise result
        return results


def _map_on_executors(
    context: SparkContext,
    function: Callable[[T], R],
    items: Sequence[T],
    tasks: int,
    weight: Callable[[T], int],
    on_progress: Callable[[int], None],
) -> list[R]:
    """Call a function on each item in up to `tasks` tasks. Progress is the summed weight of those done."""
    done = context.accumulator(0)
    group = f"sparkdl-sync-{uuid.uuid4().hex[:8]}"

    def apply(item: T) -> R:
        result = function(item)
        done.add(weight(item))
        return result

    def collect() -> list[R]:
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
        return job.result()
    except (Py4JError, PySparkException) as error:
        raise explain(error) from None


def _map_through_connect(session: Any, function: Callable[[T], R], items: Sequence[T], tasks: int) -> list[R]:
    """Do as `_map_on_executors` does, in a session that has only DataFrames."""

    def apply(batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            for row in batch.to_pylist():
                result = function(pickle.loads(row["value"]))
                yield batch.from_pylist([row | {"value": cloudpickle.dumps(result)}], batch.schema)

    rows = [(index, cloudpickle.dumps(item)) for index, item in enumerate(items)]
    frame = session.createDataFrame(rows, "index long, value binary").repartition(max(1, min(tasks, len(rows))))
    try:
        done = frame.mapInArrow(apply, frame.schema).collect()
    except Exception as error:
        raise explain(error) from None
    # These come from our own function, over the session's own channel.
    return [pickle.loads(value) for _, value in sorted(done)]
