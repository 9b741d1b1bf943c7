"""Finds the user's Spark, or starts one for the length of a call."""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from py4j.protocol import Py4JError
from pyspark import SparkConf, SparkContext
from pyspark.java_gateway import launch_gateway

from sparkdl_sync.cluster.launch.hardware import host_cores
from sparkdl_sync.cluster.spark.installation import java
from sparkdl_sync.cluster.spark.resources import Settings, is_local
from sparkdl_sync.errors import UsageError

_APP_NAME = "sparkdl-sync"
_own: weakref.WeakSet[SparkContext] = weakref.WeakSet()


Check = Callable[[Settings], None]


def settings_of(context: SparkContext) -> dict[str, str]:
    return dict(context.getConf().getAll())


def is_own(context: SparkContext) -> bool:
    return context in _own


def is_running(context: SparkContext) -> bool:
    process = getattr(context._gateway, "proc", None)
    if process is not None and process.poll() is not None:
        return False
    try:
        return context._jsc is not None and not context._jsc.sc().isStopped()
    except (Py4JError, ConnectionError):
        return False


@contextlib.contextmanager
def spark_context(master: str | None = None, slots: int = 1, check: Check = lambda _: None) -> Iterator[SparkContext]:
    """The active context, which is never stopped or changed; else spark-submit's; else our own.

    Our own has at least `slots` task slots, unless `master` says otherwise. `check` sees the settings
    before a new context asks the cluster for anything.
    """
    active = SparkContext._active_spark_context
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
    """For a driver in cluster mode that ends of its own accord: make its outcome YARN's final word.

    YARN fails an application whose driver never made a context, and runs a failed driver again. Its
    next attempt should be only for a driver that was lost.
    """
    active = SparkContext._active_spark_context
    if active is not None and not is_running(active):
        return
    if SparkContext._gateway is None:
        _submitted_context(lambda _: None)
    if exit_code:
        # Spark has no public way to unregister. If this one fails, YARN merely tries again.
        with contextlib.suppress(Py4JError, ConnectionError, AttributeError, TypeError):
            jvm: Any = SparkContext._jvm
            module = getattr(getattr(jvm.org.apache.spark.deploy.yarn, "ApplicationMaster$"), "MODULE$")
            field = next(f for f in module.getClass().getDeclaredFields() if f.getName().endswith("master"))
            field.setAccessible(True)
            failed = jvm.org.apache.hadoop.yarn.api.records.FinalApplicationStatus.FAILED
            field.get(module).unregister(failed, f"sparkdl-sync exited with code {exit_code}; see the driver's output.")


def _submitted_context(check: Check) -> SparkContext:
    SparkContext._ensure_initialized()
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
    had_jvm = SparkContext._gateway is not None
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
                _stop(context)
        finally:
            if not had_jvm:
                _end_jvm()
            logging.root.removeFilter(_is_not_from_py4j)
            if not keep_log:
                os.unlink(log.name)


def _start(settings: Mapping[str, str], variables: Mapping[str, str], log: IO[bytes], check: Check) -> SparkContext:
    try:
        with _environment(variables):
            with _output_to(log):  # The JVM inherits these, and so writes its noise there for good.
                if SparkContext._gateway is None:
                    # In a session of its own, it is spared a signal to our group while we checkpoint.
                    gateway = launch_gateway(SparkConf().setAll(list(settings.items())), {"start_new_session": True})
                    SparkContext._ensure_initialized(gateway=gateway)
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
    """It logs a page for each call to a JVM that has died, and then raises anyway."""
    return "py4j" not in record.pathname


def _stop(context: SparkContext) -> None:
    if not is_running(context):
        context._jsc = None  # pyspark would try to reach a JVM that has died.
    context.stop()


def _end_jvm() -> None:
    """A JVM keeps our settings as system properties, and would pass them to the user's next session."""
    gateway = SparkContext._gateway
    SparkContext._gateway = SparkContext._jvm = None
    if gateway is not None:
        with contextlib.suppress(Py4JError, OSError):
            gateway.shutdown()
        gateway.proc.stdin.close()
        try:
            gateway.proc.wait(timeout=10)
        except subprocess.TimeoutExpired:
            gateway.proc.kill()


@contextlib.contextmanager
def _environment(defaults: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextlib.contextmanager
def _output_to(file: IO[bytes]) -> Iterator[None]:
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
