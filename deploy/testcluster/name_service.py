"""HDFS with two NameNodes, which share a folder of edits. A test makes the failover itself."""

from __future__ import annotations

import shutil
from collections.abc import Mapping

from deploy.testcluster import settings
from deploy.testcluster.daemons import NAMENODES, Cluster
from deploy.testcluster.ports import free_address

NAME = "both"
_HDFS = "org.apache.hadoop.hdfs"


class NameService(Cluster):
    """A cluster without YARN, whose default file system is the name service."""

    def start_namenodes(self, more: Mapping[str, object]) -> None:
        """Start HDFS, with the first NameNode active."""
        first, second = NAMENODES
        (self.root / "logs").mkdir(parents=True)
        (self.root / "edits").mkdir()
        shared: dict[str, object] = {
            "fs.defaultFS": f"hdfs://{NAME}",
            "dfs.nameservices": NAME,
            f"dfs.ha.namenodes.{NAME}": ",".join(NAMENODES),
            f"dfs.client.failover.proxy.provider.{NAME}": f"{_HDFS}.server.namenode.ha.ConfiguredFailoverProxyProvider",
            "dfs.namenode.shared.edits.dir": (self.root / "edits").as_uri(),
            # Hadoop takes the value of a variable from Java's system properties.
            "dfs.ha.namenode.id": "${daemon}",
            "dfs.namenode.name.dir": f"{self.root.as_uri()}/${{daemon}}",
            "dfs.heartbeat.interval": 1,
            "ha.failover-controller.cli-check.rpc-timeout.ms": 5000,
        }
        for name in NAMENODES:
            shared[f"dfs.namenode.rpc-address.{NAME}.{name}"] = free_address()
            shared[f"dfs.namenode.http-address.{NAME}.{name}"] = free_address()
        settings.write_hdfs(self.root, shared | dict(more))
        self.run(f"{_HDFS}.server.namenode.NameNode", "-format", "-nonInteractive", options=[f"-Ddaemon={first}"])
        shutil.copytree(self.root / first, self.root / second)
        for name in (*NAMENODES, "datanode"):
            self.start_daemon(name)
        self.wait("the DataNode", lambda: self.log("datanode").read_text().count("Successfully sent block report") > 1)
        self.make_active(first)

    def make_active(self, name: str) -> None:
        """Promote a NameNode, whether or not the other one answers."""
        self.run(f"{_HDFS}.tools.DFSHAAdmin", "-transitionToActive", "--forceactive", name)
