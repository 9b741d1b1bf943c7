"""Hadoop's own HttpFS, the REST gateway, in front of a test cluster's HDFS."""

from __future__ import annotations

import contextlib
import getpass
from collections.abc import Iterator

from deploy.testcluster import plain_hadoop
from deploy.testcluster.daemons import Cluster
from deploy.testcluster.ports import free_address
from deploy.testcluster.servers import serving
from deploy.testcluster.settings import write_xml
from sparkdl_sync.storage.hadoop_settings import read_file


@contextlib.contextmanager
def httpfs(cluster: Cluster) -> Iterator[str]:
    """Run HttpFS within the block, and give its address."""
    folder = cluster.root / "httpfs"
    address = free_address()
    host, port = address.split(":")
    site = {
        "httpfs.http.hostname": host,
        "httpfs.http.port": port,
        "httpfs.hadoop.config.dir": cluster.root / "conf",
        "hadoop.http.temp.dir": folder / "web",
    }
    write_xml(folder / "httpfs-site.xml", site)
    _allow_acting_for_others(cluster)
    line = plain_hadoop.java_command(
        "org.apache.hadoop.fs.http.server.HttpFSServerWebServer",
        folder,
        ["org.apache.hadoop:hadoop-hdfs-httpfs:3.4.1"],
        [f"-Dhttpfs.{name}.dir={folder}" for name in ("home", "config", "log", "temp")],
    )
    # The gateway acts as its own account, whoever its clients are.
    with serving(line, address, folder / "output.log", env={"LANG": "C.UTF-8"}):
        yield address


def _allow_acting_for_others(cluster: Cluster) -> None:
    """Make this account a proxy user of the running NameNode."""
    file = cluster.root / "conf" / "core-site.xml"
    proxy = {f"hadoop.proxyuser.{getpass.getuser()}.{name}": "*" for name in ("hosts", "groups")}
    write_xml(file, read_file(file) | proxy)
    cluster.run("org.apache.hadoop.hdfs.tools.DFSAdmin", "-refreshSuperUserGroupsConfiguration", env={})
