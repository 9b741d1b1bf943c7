"""`session`, which gives a notebook a Spark on YARN."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sparkdl_sync.cluster.provision.requirements import installed
from sparkdl_sync.cluster.spark.resources import DISCOVERY_SCRIPT
from sparkdl_sync.cluster.yarn.sizing import JobSize
from sparkdl_sync.cluster.yarn.spark_submit import Program
from sparkdl_sync.driver import submission
from sparkdl_sync.errors import UsageError
from sparkdl_sync.resources import shipped
from sparkdl_sync.storage import PathLike

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# A notebook is idle most of the time, and then holds nothing.
_ON_DEMAND = {
    "spark.submit.deployMode": "client",
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.minExecutors": "0",
    "spark.executor.instances": "0",
    "spark.ui.showConsoleProgress": "false",
}


def session(
    queue: str | None = None,
    *,
    name: str = "sparkdl-sync",
    requirements: PathLike | None = None,
    py_files: PathLike | Sequence[PathLike] = (),
    archive: PathLike | None = None,
    conf: Mapping[str, Any] | None = None,
) -> SparkSession:
    """Start a session on YARN with dynamic allocation, and ship what `submit` would. The same call gives it again.

    Args:
        queue: YARN's queue.
        name: The application's name.
        requirements: A file of packages, as pip takes it. Those that are missing are shipped, and can be imported here.
        py_files: Your own .py or .zip files.
        archive: A packed environment, in place of this one.
        conf: Spark settings, which override all others.
    """
    from sparkdl_sync.cluster.spark.session import lasting_session

    settings = _ON_DEMAND | {"spark.app.name": name} | ({"spark.yarn.queue": queue} if queue else {})
    for key, value in (conf or {}).items():
        if not key.startswith("spark."):
            raise UsageError(f"conf has {key}, which is not a Spark setting. Write it like spark.driver.memory.")
        settings[key] = str(value).lower() if isinstance(value, bool) else str(value)
    modules = [os.fspath(each) for each in ([py_files] if isinstance(py_files, (str, os.PathLike)) else py_files)]
    packages = installed(os.fspath(requirements)) if requirements else None
    program = Program("", [], [str(shipped("conf") / DISCOVERY_SCRIPT)], modules, packages)
    packed = None if archive is None else os.fspath(archive)
    job = submission.Submission(program, None, "prepare", JobSize(1), settings, packed, may_use_gpus=True)
    spark = lasting_session(ascii(job), lambda: submission.for_session(job))
    if packages and str(packages) not in sys.path:
        sys.path.append(str(packages))
    return spark
