"""Every use of Spark's private interfaces. Check this file against each new release of Spark."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

from py4j.protocol import Py4JError
from pyspark import RDD, SparkConf, SparkContext
from pyspark.java_gateway import launch_gateway

_EXECUTOR_DATA = "org$apache$spark$scheduler$cluster$CoarseGrainedSchedulerBackend$$executorDataMap"
# Within this time Spark has lowered the number of executors that it wants, and so asks for no replacement.
_ALLOCATION_SECONDS = 0.3


class RegisteredExecutor(NamedTuple):
    """An executor as Spark's scheduler knows it."""

    id: str
    address: str  # as in a barrier stage's task infos
    cores: int
    profile: int  # the id of its resource profile


def active_context() -> SparkContext | None:
    """Give this process's context, without making one."""
    return SparkContext._active_spark_context


def connect_session() -> Any:
    """Give the user's Spark Connect session, or None. Spark ML calls from threads that have no active one."""
    module = sys.modules.get("pyspark.sql.connect.session")
    return module and (module.SparkSession.getActiveSession() or module.SparkSession._default_session)


def is_running(context: SparkContext) -> bool:
    """Tell whether a context's JVM is alive, and the context has not been stopped."""
    process = getattr(context._gateway, "proc", None)
    if process is not None and process.poll() is not None:
        return False
    try:
        return context._jsc is not None and not context._jsc.sc().isStopped()
    except (Py4JError, ConnectionError):
        return False


def slots_now(context: SparkContext) -> int:
    """Count the tasks that the present executors can run at once."""
    scala = context._jsc.sc()
    return int(scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile()))


def executors_now(context: SparkContext, ids: Iterable[str] | None = None) -> list[RegisteredExecutor]:
    """List the present executors, or those of `ids` that are present. A Spark that does not tell gives none."""
    if ids is not None and not (ids := list(ids)):
        return []
    executors = []
    with contextlib.suppress(Py4JError, ConnectionError):
        backend = context._jsc.sc().schedulerBackend()
        by_id = getattr(backend, _EXECUTOR_DATA)()
        for name in ids or backend.getExecutorIds().mkString(" ").split():
            if (found := by_id.get(name)).isDefined():
                data = found.get()
                address = data.executorAddress().hostPort()
                executors.append(RegisteredExecutor(name, address, data.totalCores(), data.resourceProfileId()))
    return executors


def request_executors(context: SparkContext, total: int) -> None:
    """Set the number of executors that the cluster is asked for. A smaller number ends none that run."""
    # requestExecutors would add to zero, because Spark does not count those that the settings asked for.
    with contextlib.suppress(Py4JError, ConnectionError):
        jvm: Any = context._jvm
        if is_running(context):
            context._jsc.sc().requestTotalExecutors(total, 0, jvm.PythonUtils.toScalaMap({}))


def release_executors(context: SparkContext, profile: int) -> None:
    """End the executors of a resource profile. Under dynamic allocation, Spark's public call for that refuses."""
    with contextlib.suppress(Py4JError, ConnectionError):
        jvm: Any = context._jvm
        if is_running(context) and (ids := [each.id for each in executors_now(context) if each.profile == profile]):
            time.sleep(_ALLOCATION_SECONDS)
            # They are not replaced, count as no failures, and go even if they still seem busy.
            context._jsc.sc().schedulerBackend().killExecutors(jvm.PythonUtils.toSeq(ids), False, False, True)


def scratch_folders(context: SparkContext) -> list[str]:
    """List the driver's folders for shuffled and cached rows. A Spark that does not tell gives none."""
    with contextlib.suppress(Py4JError, StopIteration):
        # py4j cannot call a method of SparkEnv, because one of them names a class that pip's Spark 4 lacks.
        env = context._jsc.sc().env()
        jvm: Any = context._jvm
        fields = jvm.java.lang.Class.forName("org.apache.spark.SparkEnv").getDeclaredFields()
        manager = next(field for field in fields if field.getName().endswith("blockManager"))
        manager.setAccessible(True)
        return [str(folder.getPath()) for folder in manager.get(env).diskBlockManager().localDirs()]
    return []


def collect_bytes(rdd: RDD[bytes]) -> list[bytes]:
    """Run a job whose tasks give bytes, and collect them as they are. `collect` by itself would unpickle them."""
    rdd._bypass_serializer = True  # type: ignore[attr-defined]
    return rdd.collect()


def stop(context: SparkContext) -> None:
    """Stop a context, even if its JVM has died."""
    if not is_running(context):
        context._jsc = None  # pyspark would try to reach the JVM.
    context.stop()


def has_jvm() -> bool:
    """Tell whether this process is connected to a JVM."""
    return SparkContext._gateway is not None


def jvm_version() -> str:
    """Give the version of the Spark in this process's JVM, which need not have a context yet."""
    jvm: Any = SparkContext._jvm
    return str(jvm.org.apache.spark.package.SPARK_VERSION())


def join_submitted_jvm() -> None:
    """Connect to the JVM of spark-submit, so that a new SparkConf has the job's settings."""
    SparkContext._ensure_initialized()


def start_jvm(conf: SparkConf, log: IO[bytes]) -> None:
    """Start a JVM in a session of its own, where it is spared a signal to our group while we checkpoint."""
    options = {"start_new_session": True, "stdout": log, "stderr": log}
    SparkContext._ensure_initialized(gateway=launch_gateway(conf, options))


def end_jvm() -> None:
    """End the JVM. It keeps our settings as system properties, and would pass them to the user's next session."""
    gateway = SparkContext._gateway
    SparkContext._gateway = None
    SparkContext._jvm = None
    if gateway is None:
        return
    with contextlib.suppress(Py4JError, OSError):
        gateway.shutdown()
    gateway.proc.stdin.close()
    try:
        gateway.proc.wait(timeout=10)
    except subprocess.TimeoutExpired:
        gateway.proc.kill()


def unregister_as_failed(diagnostics: str) -> None:
    """Tell YARN that the application has failed for good. If that cannot be done, YARN merely tries it again."""
    with contextlib.suppress(Py4JError, ConnectionError, AttributeError, TypeError):
        jvm: Any = SparkContext._jvm
        module = getattr(getattr(jvm.org.apache.spark.deploy.yarn, "ApplicationMaster$"), "MODULE$")
        master = next(field for field in module.getClass().getDeclaredFields() if field.getName().endswith("master"))
        master.setAccessible(True)
        failed = jvm.org.apache.hadoop.yarn.api.records.FinalApplicationStatus.FAILED
        master.get(module).unregister(failed, diagnostics)
