"""Brings a job's spark.hadoop.* settings to our own storage code, which does not go through Spark.

YARN's containers have them in a file. This serves the submitter, a driver elsewhere, and other masters' tasks.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from typing import Any

from sparkdl_sync.cluster.spark.installation import container_settings, site_settings_if_any
from sparkdl_sync.cluster.spark.resources import Settings
from sparkdl_sync.storage import hadoop_settings

_PREFIX = "spark.hadoop."
# Spark 4 sets these in every session, and they only tune its own reader.
_SPARKS_OWN = "spark.hadoop.fs.s3a.vectored."


def follow_spark() -> None:
    """Have this process's storage code take these settings from its Spark, whenever it connects to a store."""
    if _of_this_driver not in hadoop_settings.job_sources:
        hadoop_settings.job_sources.append(_of_this_driver)


def variables(spark_settings: Settings) -> dict[str, str]:
    """Give the environment variables that make a process use a job's settings."""
    overrides = hadoop_part(spark_settings)
    return {hadoop_settings.JOB_VARIABLE: json.dumps(overrides)} if overrides else {}


def among(settings: Settings) -> dict[str, str]:
    """Pick the Spark settings that are for Hadoop."""
    names = [name for name in settings if name.startswith(_PREFIX) and not name.startswith(_SPARKS_OWN)]
    return {name: settings[name] for name in names}


def hadoop_part(settings: Settings) -> dict[str, str]:
    return {name.removeprefix(_PREFIX): value for name, value in among(settings).items()}


def _of_this_driver() -> Settings:
    """Ask the running Spark, or else spark-submit, or else the site's defaults that a new Spark would get."""
    if container_settings():
        return {}
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    if is_submitted or "pyspark" in sys.modules:
        from sparkdl_sync.cluster.spark.private import active_context

        context = active_context()
        if context is not None or is_submitted:
            return _of_spark(context)
    return hadoop_part(site_settings_if_any())


@functools.lru_cache(maxsize=1)
def _of_spark(context: Any) -> Settings:
    """Give the settings of a context, or with None those of spark-submit. Each costs many calls to the JVM."""
    from pyspark import SparkConf

    from sparkdl_sync.cluster.spark.private import join_submitted_jvm

    if context is None:
        join_submitted_jvm()
    conf = SparkConf() if context is None else context.getConf()
    return hadoop_part(dict(conf.getAll()))
