"""Every back end keeps the same promises, against a real server."""

import json
import subprocess

import pytest
from pyarrow import fs

from deploy.testcluster import jars
from deploy.testcluster.settings import free_address, write_xml
from sparkdl_sync.cluster.spark.installation import java
from sparkdl_sync.data.dataset.manifest import read_manifest
from sparkdl_sync.data.ingest import staging
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.events import EventLog, read_events
from sparkdl_sync.storage import locate
from tests.support import answers, copied, train_locally, wait_until, weights_of


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """A bucket in S3Proxy, which checks each request's signature."""
    folder, address = tmp_path_factory.mktemp("s3"), free_address()
    (folder / "s3proxy.conf").write_text(
        f"s3proxy.endpoint=http://{address}\ns3proxy.authorization=aws-v2-or-v4\ns3proxy.ignore-unknown-headers=true\n"
        "s3proxy.identity=name\ns3proxy.credential=word\njclouds.provider=transient\n"
        "jclouds.identity=none\njclouds.credential=none\n"
    )
    (jar,) = jars.fetch(["org.gaul:s3proxy:3.0.0:jar-with-dependencies"])
    line = [java(), "-XX:TieredStopAtLevel=1", "-jar", jar, "--properties", folder / "s3proxy.conf"]
    variables = {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ACCESS_KEY_ID": "name",
        "AWS_SECRET_ACCESS_KEY": "word",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as server, pytest.MonkeyPatch.context() as patch:
        try:
            for name, value in variables.items():
                patch.setenv(name, value)
            wait_until(lambda: answers(address))
            store = fs.S3FileSystem(
                endpoint_override=f"http://{address}", region="us-east-1", allow_bucket_creation=True
            )
            store.create_dir("pictures")
            yield locate("s3://pictures")
        finally:
            server.kill()


@pytest.fixture(params=["file", "hdfs", "webhdfs", "s3"])
def folder(request, tmp_path):
    if request.param == "file":
        return locate(tmp_path)
    if request.param == "s3":
        return request.getfixturevalue("bucket") / tmp_path.name
    cluster = request.getfixturevalue("cluster")
    authority = cluster.setting("dfs.namenode.http-address") if request.param == "webhdfs" else ""
    return locate(f"{request.param}://{authority}/user/alice/{tmp_path.name}")


def test_files_are_written_listed_read_and_removed(folder):
    file = folder / "a b" / "caf\xe9 100%#+.bin"
    assert (file.info(), file.parent.list()) == (None, [])
    with pytest.raises(FileNotFoundError):
        file.read()
    file.write(b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        file.write(b"second", exclusive=True)
    assert file.read() == b"first"
    file.write(iter([b"0123", b"456789"]))
    assert [info[:3] for info in file.parent.list()] == [(file.name, False, 10)]
    with file.open() as opened:
        opened.seek(-4, 2)
        assert (opened.read(2), opened.read()) == (b"67", b"89")
    file.parent.rename(folder / "moved")
    assert (file.exists(), (folder / "moved" / file.name).read()) == (False, b"0123456789")
    (folder / "moved").remove()
    (folder / "moved").remove()
    assert folder.list() == []


def test_a_write_that_fails_leaves_nothing(folder):
    def torn():
        yield b"half"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        (folder / "file").write(torn())
    # Over WebHDFS, the DataNode may make the hidden file only after we have removed it.
    assert [file for file in folder.list() if folder.scheme != "webhdfs" or not file.name.startswith(".")] == []


def test_a_dataset_and_a_run_on_an_object_store_give_the_local_weights(bucket, dataset, exact_settings, exact_run):
    with staging.staged(bucket / "data", overwrite=False) as stage:
        copied(dataset, stage.dataset)
    assert read_manifest(bucket / "data") == read_manifest(locate(dataset))
    run = train_locally(bucket / "data", bucket / "run", 1, **exact_settings, loader={"cache_mb": 1})
    assert weights_of(run) == weights_of(exact_run)
    assert run.history.equals(exact_run.history)


def test_events_are_all_read_whether_or_not_their_driver_lived_to_merge_them(folder):
    steps, file = [{"kind": "step", "step": step} for step in range(1, 14)], folder / "events.jsonl"
    killed = EventLog(file)
    killed.rewind(0, 0)
    for step in steps:
        killed.add([step])
    assert list(read_events(file)) == steps
    resumed = EventLog(file)
    resumed.rewind(11, 0)
    assert list(read_events(file)) == steps[:11]
    resumed.add(steps[11:])
    resumed.merge()
    assert list(map(json.loads, file.read().splitlines())) == steps


def test_hadoops_own_client_reads_what_we_write_and_we_are_refused_like_it(cluster, home):
    (home / "note").write(b"hello")
    assert cluster.run("org.apache.hadoop.fs.FsShell", "-cat", home / "note") == "hello"
    with pytest.raises(PermissionError, match="user=alice"):
        locate("hdfs:///elsewhere").write(b"")


def test_a_name_service_fails_over_from_a_dead_namenode(cluster, home, tmp_path, monkeypatch):
    (home / "shared").write(b"seen")
    settings = {
        "fs.defaultFS": "hdfs://${service}",
        "service": "both",
        "dfs.nameservices": "both",
        "dfs.ha.namenodes.both": "dead,alive",
        "dfs.namenode.rpc-address.both.dead": free_address(),
        "dfs.namenode.rpc-address.both.alive": home.authority,
    }
    write_xml(tmp_path / "hdfs-site.xml", settings)
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    file = locate("hdfs:///user/alice/shared")
    assert (str(file), file.read()) == ("hdfs://both/user/alice/shared", b"seen")


def test_a_namenode_that_is_not_there_is_never_taken_for_an_absent_file():
    with pytest.raises(UsageError, match="No NameNode answers"):
        locate(f"hdfs://{free_address()}/run").exists()
