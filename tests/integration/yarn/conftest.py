import json

import pytest

from deploy.testcluster.daemons import Cluster
from sparkdl_sync.storage import locate
from tests.support import command, copied


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Real YARN and HDFS, with this process and its children pointed at them as an ordinary user."""
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        cluster.run("org.apache.hadoop.fs.FsShell", "-mkdir", "/user/alice")
        cluster.run("org.apache.hadoop.fs.FsShell", "-chown", "alice", "/user/alice")
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (cluster.environment | {"HADOOP_USER_NAME": "alice"}).items():
                patch.setenv(name, value)
            yield cluster
    finally:
        cluster.destroy()


@pytest.fixture(scope="package")
def home(cluster):
    return locate("hdfs:///user/alice")


@pytest.fixture(scope="package")
def hdfs_dataset(home, dataset):
    return copied(dataset, home / "data")


@pytest.fixture(scope="package")
def archive(cluster):
    done = command("pack", "--cpu", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["archive"]
