"""Spark's own external shuffle service, as an auxiliary service of a NodeManager."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from deploy.testcluster import jars
from deploy.testcluster.settings import write_xml

_SERVICE = "org.apache.spark:spark-network-yarn_2.12:3.5.5"
_NODE_MANAGERS_OWN = ("hadoop-", "log4j-", "slf4j-")


def yarn_settings(folder: Path, spark_35: Path, services: Mapping[str, Mapping[str, object]]) -> dict[str, object]:
    """Give the settings with which a NodeManager runs these services. Each has a name and Spark settings of its own.

    The published jar lacks its dependencies, so they come from the Spark 3.5 at `spark_35`.
    """
    libraries = [jar for jar in (spark_35 / "jars").glob("*.jar") if not jar.name.startswith(_NODE_MANAGERS_OWN)]
    settings: dict[str, object] = {"yarn.nodemanager.aux-services": ",".join(services)}
    for name, own in services.items():
        write_xml(folder / name / "spark-shuffle-site.xml", own)
        prefix = f"yarn.nodemanager.aux-services.{name}"
        settings[f"{prefix}.class"] = "org.apache.spark.network.yarn.YarnShuffleService"
        settings[f"{prefix}.classpath"] = ":".join(map(str, [folder / name, *jars.fetch([_SERVICE]), *libraries]))
    return settings
