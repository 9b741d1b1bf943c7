"""Finds the user's Spark, or starts one for the length of a call."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

import pyspark
from pyspark import SparkConf, SparkContext
from pyspark.sql import SparkSession

from sparkdl_sync.cluster.launch.hardware import host_cores
from sparkdl_sync.cluster.spark import hadoop_overrides, private, security
from sparkdl_sync.cluster.spark.installation import Release, container_settings, home_for, java, site_settings_if_any
from sparkdl_sync.cluster.spark.resources import Settings, is_local
from sparkdl_sync.console import say
from sparkdl_sync.environ import variables_set
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import locate
from sparkdl_sync.storage.hadoop_settings import settings_folder

_APP_NAME = "sparkdl-sync"
_own: weakref.WeakSet[SparkContext] = weakref.WeakSet()
_calls: weakref.WeakKeyDictionary[SparkContext, str] = weakref.WeakKeyDictionary()
# It is held while deciding whether to make spark-submit's context, of which there can be only one.
creating = threading.Lock()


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
    Release.parse(pyspark.__version__).require_supported(f"This Python took it from {pyspark.__file__}.")
    with contextlib.ExitStack() as stack:
        context = _users_context(check)
        if context is None:
            context = stack.enter_context(_own_context(master or f"local[{max(slots, host_cores())}]", check))
        elif master not in (None, context.master):
            raise UsageError(f"Spark is already running on {context.master}, not {master}. Leave the master out.")
        if context.master != "yarn":
            stack.enter_context(variables_set(hadoop_overrides.variables(settings_of(context)), context.environment))
        yield context


def _users_context(check: Check) -> SparkContext | None:
    with creating:
        active = private.active_context()
        if active is None:
            return submitted_context(check) if "PYSPARK_GATEWAY_PORT" in os.environ else None
    check(settings_of(active))
    return active


def submitted_context(check: Check = lambda _: None) -> SparkContext:
    """Make the context of the job that spark-submit has started."""
    private.join_submitted_jvm()
    conf = SparkConf().setIfMissing("spark.log.level", "ERROR")
    # Spark would wait for executors in silence; we wait ourselves, and say what for.
    conf.setIfMissing("spark.scheduler.minRegisteredResourcesRatio", "0")
    _secure(conf)
    check(dict(conf.getAll()))
    with _environment({"PYSPARK_PYTHON": sys.executable} if is_local(conf.get("spark.master", "local")) else {}):
        # This holds a lock, which a user's own call then waits for.
        return _with_private_scratch(SparkContext.getOrCreate(conf))


def _secure(conf: SparkConf) -> None:
    """Add our defaults to the settings of a JVM that runs already, so that none is on its command line."""
    settings = dict(conf.getAll())
    # A driver in a container cannot tell the site's settings from the job's.
    site = settings if container_settings() else site_settings_if_any()
    job = dict(settings.items() - site.items())
    of_site = dict(settings.items() & site.items())
    conf.setAll(list(security.defaults(of_site, job, Release.parse(private.jvm_version())).items()))


@contextlib.contextmanager
def _own_context(master: str, check: Check) -> Iterator[SparkContext]:
    java()
    settings = {"spark.master": master, "spark.app.name": _APP_NAME, "spark.ui.showConsoleProgress": "false"}
    variables = {}
    if master.startswith("local"):
        # Nothing of a Spark on one machine should listen beyond it.
        settings["spark.driver.host"] = "127.0.0.1"
        variables = {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
        # This JVM only schedules, so its optimising compiler would take cores from the workers for nothing.
        variables["SPARK_SUBMIT_OPTS"] = "-XX:TieredStopAtLevel=1"
    elif folder := settings_folder():
        variables = {"HADOOP_CONF_DIR": str(folder)}  # Spark does not look in the other places that we do.
    had_jvm = private.has_jvm()
    with tempfile.NamedTemporaryFile(prefix="sparkdl-sync-spark-", suffix=".log", delete=False) as log:
        keep_log = False
        logging.root.addFilter(_is_not_from_py4j)
        try:
            context = _start(settings, variables, log, check, {})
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


def lasting_session(
    call: str, starting: Callable[[], contextlib.AbstractContextManager[tuple[Settings, Settings]]]
) -> SparkSession:
    """Start a session on YARN that the user stops, or give the one that the same `call` has started."""
    active = private.active_context()
    if active is not None and private.is_running(active):
        if _calls.get(active) != call:
            raise UsageError("Another Spark session is running in this process. Stop it first, with spark.stop().")
        return SparkSession.builder.getOrCreate()
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        raise UsageError("spark-submit has started this program's Spark. Use SparkSession.builder.getOrCreate().")
    if active is not None:
        private.stop(active)
    private.end_jvm()
    with (
        starting() as (settings, secrets),
        variables_set({"PYSPARK_PYTHON": settings["spark.pyspark.python"], "HADOOP_CONF_DIR": str(settings_folder())}),
        tempfile.NamedTemporaryFile(prefix="sparkdl-sync-spark-", suffix=".log", delete=False) as log,
    ):
        say(f"Starting Spark on YARN. Its log is {log.name}")
        context = _start(settings, {}, log, lambda _: None, secrets)
    _calls[context] = call
    return SparkSession(context)


def _start(settings: Settings, variables: Settings, log: IO[bytes], check: Check, secrets: Settings) -> SparkContext:
    """`secrets` are given only once the JVM runs, so that they are not on its command line."""
    try:
        with _environment(variables):
            if not private.has_jvm():
                home = home_for(Release.parse(pyspark.__version__), settings["spark.master"])
                with variables_set({"SPARK_HOME": str(home)}):
                    private.start_jvm(SparkConf().setAll(list(settings.items())), log)
            conf = SparkConf().setAll([*settings.items(), *secrets.items()])
            # pip's Spark, in the place of the site's, must see the same storage.
            for name, value in hadoop_overrides.among(site_settings_if_any()).items():
                conf.setIfMissing(name, value)
            _secure(conf)
            check(dict(conf.getAll()))
            return _with_private_scratch(SparkContext(conf=conf))
    except UsageError:
        raise
    except Exception as error:
        lines = [*Path(log.name).read_text(errors="replace").splitlines(), *str(error).splitlines()]
        reasons = [line for line in lines if line.strip() and not line.startswith(("\t", "WARNING"))]
        raise UsageError(f"Spark did not start on {settings['spark.master']}:\n" + "\n".join(reasons[-5:])) from None


def _with_private_scratch(context: SparkContext) -> SparkContext:
    """Close the folders for shuffled rows while they are empty. Spark leaves them open, in the shared /tmp."""
    for folder in map(locate, private.scratch_folders(context)):
        if access := folder.access():
            folder.grant(access.closed())
    return context


def _is_not_from_py4j(record: logging.LogRecord) -> bool:
    """Filter out py4j, which logs a page for each call to a JVM that has died, and then raises anyway."""
    return "py4j" not in record.pathname


def _environment(defaults: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """Give a block within which those of the variables that are unset are set."""
    return variables_set({name: value for name, value in defaults.items() if name not in os.environ})
