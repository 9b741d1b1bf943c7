"""The settings of the test cluster: every address on loopback, and separate ports and folders for each daemon."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from deploy.testcluster.ports import free_address
from sparkdl_sync.storage.hadoop_settings import read_file

SHIPPED = Path(__file__).resolve().parents[1] / "yarn"
NODES = ("node1", "node2")
GPUS_ON_A_NODE = 2
_SCHEDULER = "yarn.scheduler.capacity."
_LOG4J = """log4j.rootLogger=${level},out
log4j.appender.out=org.apache.log4j.ConsoleAppender
log4j.appender.out.target=System.err
log4j.appender.out.layout=org.apache.log4j.PatternLayout
log4j.appender.out.layout.ConversionPattern=%d %p %c{1}: %m%n
"""
_SPARK_DEFAULTS = """# Short jobs on few cores start sooner without Java's optimising compiler.
spark.driver.defaultJavaOptions -XX:TieredStopAtLevel=1
spark.executor.defaultJavaOptions -XX:TieredStopAtLevel=1
spark.yarn.am.extraJavaOptions -XX:TieredStopAtLevel=1
# The GPUs are stand-ins: YARN and Spark assign them, and the workers compute on CPUs.
spark.sparkdl.standInGpus true
"""


def write_xml(file: Path, settings: Mapping[str, object]) -> None:
    root = ElementTree.Element("configuration")
    for name, value in settings.items():
        entry = ElementTree.SubElement(root, "property")
        ElementTree.SubElement(entry, "name").text = name
        ElementTree.SubElement(entry, "value").text = str(value)
    ElementTree.indent(root)
    file.parent.mkdir(parents=True, exist_ok=True)
    ElementTree.ElementTree(root).write(file, encoding="utf-8")


def write_hdfs(root: Path, more: Mapping[str, object], host: str = "127.0.0.1") -> None:
    core = {"fs.defaultFS": f"hdfs://{free_address(host)}", "hadoop.tmp.dir": root / "state"}
    addresses = ("namenode.http-address", "datanode.address", "datanode.ipc.address", "datanode.http.address")
    hdfs: dict[str, object] = {f"dfs.{name}": free_address(host) for name in addresses}
    hdfs |= {"dfs.replication": 1, "dfs.datanode.hostname": host, "dfs.namenode.safemode.extension": 0}
    core |= {name: value for name, value in more.items() if not name.startswith(("dfs.", "yarn."))}
    write_xml(root / "conf" / "core-site.xml", core)
    write_xml(root / "conf" / "hdfs-site.xml", hdfs | {k: v for k, v in more.items() if k.startswith("dfs.")})
    write_logging(root / "conf")


def write_logging(folder: Path) -> Path:
    """Write the file that sends a server's log to standard error, at Java's system property `level`."""
    file = folder / "log4j.properties"
    file.write_text(_LOG4J)
    return file


def write_yarn(
    root: Path, more: Mapping[str, object] | None = None, host: str = "127.0.0.1", passed_on: Sequence[str] = ()
) -> None:
    """Write YARN's settings. Containers inherit the NodeManagers' variables that are `passed_on`."""
    addresses = ("address", "scheduler.address", "resource-tracker.address", "admin.address", "webapp.address")
    yarn: dict[str, object] = {f"yarn.resourcemanager.{name}": free_address(host) for name in addresses}
    yarn |= {
        "yarn.resourcemanager.hostname": host,
        "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms": 250,
        "yarn.scheduler.include-port-in-node-name": "true",
        "yarn.scheduler.minimum-allocation-mb": 256,
        "yarn.scheduler.maximum-allocation-mb": 32768,
        "yarn.scheduler.maximum-allocation-vcores": 32,
    }
    yarn |= {name: value for name, value in (more or {}).items() if name.startswith("yarn.")}
    conf = root / "conf"
    write_xml(conf / "yarn-site.xml", yarn)
    if yarn.get("yarn.resource-types") != "":
        shutil.copy(SHIPPED / "resource-types.xml", conf)
    scheduler = read_file(SHIPPED / "capacity-scheduler.xml")
    own = {name: value for name, value in yarn.items() if name.startswith(_SCHEDULER)}
    write_xml(conf / "capacity-scheduler.xml", scheduler | {f"{_SCHEDULER}maximum-am-resource-percent": 1} | own)
    for node in NODES:
        _write_node(root / node, conf, yarn, host, passed_on)
    (root / "spark-conf").mkdir()
    (root / "spark-conf" / "spark-defaults.conf").write_text(_SPARK_DEFAULTS)


def _write_node(folder: Path, conf: Path, yarn: Mapping[str, object], host: str, passed_on: Sequence[str]) -> None:
    shutil.copytree(conf, folder / "conf")
    own = {name: free_address(host) for name in ("address", "localizer.address", "webapp.address")} | {
        "hostname": host,
        "local-dirs": folder / "local",
        "log-dirs": folder / "logs",
        # Nominal sizes, so that realistic requests fit on any machine.
        "resource.memory-mb": 32768,
        "resource.cpu-vcores": 32,
        "vmem-check-enabled": "false",
        "disk-health-checker.max-disk-utilization-per-disk-percentage": 100,
        "env-whitelist": ",".join(["JAVA_HOME", "LANG", "SPARK_LOCAL_IP", *passed_on]),
        "admin-env": f"MALLOC_ARENA_MAX=4,PATH={folder}/devices:/usr/bin:/bin,STAND_IN_DEVICES={folder}/devices",
    }
    site = {**yarn, "fs.AbstractFileSystem.file.impl": "org.apache.hadoop.fs.local.ChmodlessLocalFs"}
    write_xml(folder / "conf" / "yarn-site.xml", site | {f"yarn.nodemanager.{k}": v for k, v in own.items()})
    if (conf / "resource-types.xml").exists():
        gpus = {"yarn.nodemanager.resource-type.yarn.io/gpu": GPUS_ON_A_NODE}
        write_xml(folder / "conf" / "node-resources.xml", gpus)
    (folder / "devices").mkdir()
    shutil.copy(Path(__file__).with_name("nvidia-smi"), folder / "devices")
    for number in range(GPUS_ON_A_NODE):
        (folder / "devices" / f"GPU-{folder.name}-{number}").write_text("free\n")
