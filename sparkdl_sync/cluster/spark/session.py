"""Finds the user's Spark, or starts one for the length of a call."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from pyspark import SparkConf, SparkContext

from sparkdl_sync.cluster.launch.hardware import host_cores
from sparkdl_sync.cluster.spark import private
from sparkdl_sync.cluster.spark.installation import java
from sparkdl_sync.cluster.spark.resources import Settings, is_local
from sparkdl_sync.errors import UsageError

_APP_NAME = "sparkdl-sync"
_own: weakref.WeakSet[SparkContext] = weakref.WeakSet()


Check = Callable[[Settings], None]


def settings_of(context: SparkContext) -> dict[str, str]:
    """Give all of a context's settings."""
    return dict(context.getConf().getAll())


def is_own(context: SparkContext) -> bool:
    """Tell whether we started a context, and so may start it again."""
    return context in _own


@contextlib.contextmanager
def spark_context(master: str | None = None, slots: int = 1, check: Check = lambda _: None) -> Iterator[SparkContext]:
    """Give the active context, or else spark-submit's, or else our own. Only our own is stopped or changed.

    Our own has at least `slots` task slots, unless `master` says otherwise. `check` sees the settings before a new
    context asks the cluster for anything.
    """
    active = private.active_context()
    if active is not None:
        check(settings_of(active))
    elif "PYSPARK_GATEWAY_PORT" in os.environ:
        active = _submitted_context(check)
    if active is not None:
        if master not in (None, active.master):
            raise UsageError(f"Spark is already running on {active.master}, not {master}. Leave the master out.")
        yield active
        return
    with _own_context(master or f"local[{max(slots, host_cores())}]", check) as context:
        yield context


def settle_with_yarn(exit_code: int) -> None:
    """Make the outcome of a driver in cluster mode YARN's final word, when the driver ends of its own accord.

    YARN fails an application whose driver never made a context, and runs a failed driver again. Its next attempt should
    be only for a driver that was lost.
    """
    active = private.active_context()
    if active is not None and not private.is_running(active):
        return
    if not private.has_jvm():
        _submitted_context(lambda _: None)
    if exit_code:
        private.unregister_as_failed(f"sparkdl-sync exited with code {exit_code}; see the driver's output.")


def _submitted_context(check: Check) -> SparkContext:
    private.join_submitted_jvm()
    conf = SparkConf().setIfMissing("spark.log.level", "ERROR")
    # Spark would wait for executors in silence; we wait ourselves, and say what for.
    conf.setIfMissing("spark.scheduler.minRegisteredResourcesRatio", "0")
    check(dict(conf.getAll()))
    with _environment({"PYSPARK_PYTHON": sys.executable} if is_local(conf.get("spark.master", "local")) else {}):
        return SparkContext(conf=conf)


@contextlib.contextmanager
def _own_context(master: str, check: Check) -> Iterator[SparkContext]:
    java()
    settings = {"spark.master": master, "spark.app.name": _APP_NAME, "spark.ui.showConsoleProgress": "false"}
    variables = {}
    if master.startswith("local"):
        # Nothing of a Spark on one machine should listen beyond it.
        settings |= {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}
        variables = {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
        # This JVM only schedules, so its optimising compiler would take cores from the workers for nothing.
        variables["SPARK_SUBMIT_OPTS"] = "-XX:TieredStopAtLevel=1"
    had_jvm = private.has_jvm()
    with tempfile.NamedTemporaryFile(prefix="sparkdl-sync-spark-", suffix=".log", delete=False) as log:
        keep_log = False
        logging.root.addFilter(_is_not_from_py4j)
        try:
            context = _start(settings, variables, log, check)
            _own.add(context)
            try:
                yield context
            except Exception as error:
                keep_log = "Spark's log" in str(error)
                if keep_log:
                    error.add_note(f"Spark's log is {log.name}")
                raise
            finally:
                private.stop(context)
        finally:
            if not had_jvm:
                private.end_jvm()
            logging.root.removeFilter(_is_not_from_py4j)
            if not keep_log:
                os.unlink(log.name)


def _start(settings: Mapping[str, str], variables: Mapping[str, str], log: IO[bytes], check: Check) -> SparkContext:
    try:
        with _environment(variables):
            with _output_to(log):  # The JVM inherits these, and so writes its noise there for good.
                if not private.has_jvm():
                    private.start_jvm(SparkConf().setAll(list(settings.items())))
            conf = SparkConf().setAll(list(settings.items()))
            check(dict(conf.getAll()))
            return SparkContext(conf=conf)
    except UsageError:
        raise
    except Exception as error:
        lines = [*Path(log.name).read_text(errors="replace").splitlines(), *str(error).splitlines()]
        reasons = [line for line in lines if line.strip() and not line.startswith(("\t", "WARNING"))]
        raise UsageError(f"Spark did not start on {settings['spark.master']}:\n" + "\n".join(reasons[-5:])) from None


def _is_not_from_py4j(record: logging.LogRecord) -> bool:
    """Filter out py4j, which logs a page for each call to a JVM that has died, and then raises anyway."""
    return "py4j" not in record.pathname


@contextlib.contextmanager
def _environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """Within the block, set those of the variables that are unset."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextlib.contextmanager
def _output_to(file: IO[bytes]) -> Iterator[None]:
    """Within the block, send this process's standard output and error to a file."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in saved:
            os.dup2(file.fileno(), descriptor)
        yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)
