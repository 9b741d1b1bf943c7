"""Every back end keeps the same promises, against a real server."""

import functools
import getpass
import itertools
import json
import threading
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparkdl_sync as sds
from deploy.testcluster.ports import free_address
from deploy.testcluster.settings import write_xml
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.dataset.writing import staging
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.events import EventLog, read_events
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from sparkdl_sync.storage.replacing import put_in_place
from tests.integration.yarn.stores import GS, folder, gateway, gs_bucket, s3_bucket  # noqa: F401
from tests.support import copied, train_locally, wait_until, weights_of

# ruff: noqa: F811


def test_files_are_written_listed_read_and_removed(folder):
    file = folder / "a b" / "caf\xe9 100%#+.bin"
    assert (file.info(), file.parent.list()) == (None, [])
    with pytest.raises(FileNotFoundError):
        file.read()
    file.write(b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        file.write(b"second", exclusive=True)
    assert file.read() == b"first"
    assert not (file / "below").exists()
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


def test_a_folder_that_holds_only_folders_is_listed_moved_and_removed(folder):
    for path in ("tree/ant/deep/1", "tree/bee/2", "tree-top"):
        (folder / path).write(path.encode())
    assert [(info.name, info.is_dir) for info in folder.list()] == [("tree", True), ("tree-top", False)]
    assert [(info.name, info.is_dir) for info in (folder / "tree").list()] == [("ant", True), ("bee", True)]
    with pytest.raises(UsageError, match="holds ant/deep/1, bee/2, and is not a dataset"):
        staging.require_free(folder / "tree", overwrite=True)
    (folder / "tree").rename(folder / "moved")
    assert (folder / "moved/ant/deep/1").read() == b"tree/ant/deep/1"
    with pytest.raises(FileNotFoundError):
        (folder / "tree").rename(folder / "again")
    (folder / "moved").remove()
    assert [info.name for info in folder.list()] == ["tree-top"]


def test_a_file_that_is_being_replaced_is_always_there_and_whole(folder):
    versions = [json.dumps({"beat": "x" * number}).encode() for number in range(12)]
    file = folder / "status.json"
    file.write(versions[0])
    done = threading.Event()

    def watch(look):
        seen = {look()}
        while not done.is_set():
            seen.add(look())
        return seen

    def is_listed():
        return file.name in [info.name for info in folder.list()]

    with ThreadPoolExecutor() as pool:
        read, found, listed = (pool.submit(watch, look) for look in (file.read, file.exists, is_listed))
        try:
            for version in versions[1:]:
                file.write(version)
        finally:
            done.set()
    assert read.result() <= set(versions)
    assert found.result() == listed.result() == {True}
    assert [info[:3] for info in folder.list()] == [(file.name, False, len(versions[-1]))]


@pytest.mark.parametrize("folder", ["webhdfs", "httpfs", GS], indirect=True)
def test_a_long_file_that_is_replaced_under_a_reader_is_neither_mixed_nor_absent(folder):
    steps = [{"kind": "step", "step": step, "note": "x" * 100_000} for step in range(15)]
    lines = [json.dumps(step).encode() + b"\n" for step in steps]
    file = folder / "events.jsonl"
    file.write(b"".join(lines[:14]))
    events = read_events(file)
    assert next(events) == steps[0]
    with file.open() as opened:
        file.write(b"".join(lines))
        with pytest.raises(OSError, match="was replaced") as raised:
            opened.read()
    assert not isinstance(raised.value, FileNotFoundError)
    assert list(events) == steps[1:]


@pytest.mark.parametrize("folder", [pytest.param("httpfs", marks=pytest.mark.cluster), "s3", GS], indirect=True)
def test_a_dataset_and_a_run_on_another_store_give_the_local_weights(folder, dataset, exact_settings, exact_run):
    with staging.staged(folder / "data", overwrite=False) as stage:
        copied(dataset, stage.dataset)
    staging.require_free(folder / "data", overwrite=True)
    assert read_manifest(folder / "data") == read_manifest(locate(dataset))
    run = train_locally(folder / "data", folder / "run", 1, **exact_settings, loader={"cache_mb": 1})
    assert weights_of(run) == weights_of(exact_run)
    assert run.history.equals(exact_run.history)

    for leg in ({"max_steps": 2}, {}):
        sharded = train_locally(folder / "data", folder / "sharded", 1, **exact_settings | leg, shard="all")
    assert weights_of(sharded) == weights_of(exact_run)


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


def as_superuser(cluster, method, place, operation, **options):
    """Ask the NameNode with no code of ours."""
    query = urllib.parse.urlencode({"op": operation, "user.name": getpass.getuser(), **options})
    url = f"http://{cluster.setting('dfs.namenode.http-address')}/webhdfs/v1{place.path}?{query}"
    with urllib.request.urlopen(urllib.request.Request(url, method=method)) as reply:
        return json.loads(reply.read() or "{}")


@pytest.mark.parametrize("folder", ["hdfs", "webhdfs", "httpfs"], indirect=True)
def test_on_hdfs_rows_are_private_from_the_first_byte(folder, cluster, dataset):
    def modes(*places):
        return [as_superuser(cluster, "GET", place, "GETFILESTATUS")["FileStatus"]["permission"] for place in places]

    with staging.staged(folder / "data", overwrite=False) as stage:
        assert modes(stage.dataset.parent) == ["700"]
        copied(dataset, stage.dataset)
    staging.require_free(folder / "data", overwrite=True)
    (folder / "run" / ".keep").write(b"")
    run = RunFolder(folder / "run")
    with run.writing():
        assert modes(run.root, run.data) == ["700", "700"]

    def rows():
        yield b"row"
        (partial,) = wait_until(lambda: [each.name for each in folder.list() if each.name.endswith(".partial")])
        assert modes(folder / partial) == ["600"]

    # A gateway holds back a short upload.
    (folder / "rows.csv").write(itertools.chain([bytes(2**20)], rows()), private=True)
    assert modes(folder, folder / "data", folder / "rows.csv") == ["755", "700", "600"]


def test_on_hdfs_what_is_replaced_keeps_its_mode_and_its_acl(cluster, home, gateway):
    top = home / "replaced"
    for path in ("plain", "file", "folder/part"):
        (top / path).write(b"old")
    put = functools.partial(as_superuser, cluster, "PUT")
    put(top / "plain", "SETPERMISSION", permission="640")
    put(top / "file", "SETACL", aclspec="user::rw-,user:bob:rw-,group::---,mask::r--,other::---")
    put(top / "folder", "MODIFYACLENTRIES", aclspec="user:bob:r-x,other::---,default:user:bob:r-x")
    put(top, "MODIFYACLENTRIES", aclspec="default:user:eve:rwx")  # New files would get this entry.

    def accesses():
        places = (top / "plain", top / "file", top / "folder")
        return [as_superuser(cluster, "GET", place, "GETACLSTATUS")["AclStatus"] for place in places]

    before = accesses()
    for store in (
        f"hdfs://{top.authority}",
        f"webhdfs://{cluster.setting('dfs.namenode.http-address')}",
        f"webhdfs://{gateway}",
    ):
        here = locate(store + top.path)
        (here / "plain").write(b"new")
        (here / "file").write(b"new", private=True)
        (here / "made" / "part").write(b"new")
        put_in_place(here / "made", here / "folder", staging.DATASET)
        assert accesses() == before
    # Alice is not in this group, so hers must not take its place.
    for name in ("plain", "file"):
        put(top / name, "SETOWNER", group="payroll")
    (top / "plain").write(b"new")
    (here / "file").write(b"new")
    assert [status["permission"] for status in accesses()[:2]] == ["600", "600"]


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


@pytest.mark.parametrize("folder", ["hdfs", "s3"], indirect=True)
def test_a_loader_streams_from_a_remote_store(folder, dataset):
    batches = zip(sds.Loader(str(copied(dataset, folder / "data")), 64), sds.Loader(dataset, 64), strict=True)
    assert [ours["image"].equal(local["image"]) for ours, local in batches] == [True] * 4
