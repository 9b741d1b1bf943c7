"""Jobs on a cluster whose storage is described by more than one NameNode's address."""

import json
import re
import shutil

import pytest

from deploy.testcluster.object_stores import s3proxy
from deploy.testcluster.ports import free_address
from deploy.testcluster.settings import NODES, write_xml
from sparkdl_sync.storage import hadoop_settings, locate, location
from tests.support import ROOT, command, copied, user_environment, weights_of, words_of

pytestmark = pytest.mark.cluster


def test_with_viewfs_as_the_default_file_system_a_job_trains(
    cluster, home, archive, hdfs_dataset, exact_settings, exact_run, tmp_path
):
    settings = shutil.copytree(cluster.root / "conf", tmp_path / "conf")
    mounts = {
        "fs.defaultFS": "viewfs://all",
        "fs.viewfs.mounttable.all.link./user": str(home.parent),
        "fs.viewfs.mounttable.all.link./photos": str(hdfs_dataset),
    }
    for name in ("core-site.xml", "hdfs-site.xml", "yarn-site.xml"):
        write_xml(settings / name, hadoop_settings.read_file(settings / name) | mounts)
    where = ["--data", "viewfs:///photos", "--run", "viewfs://all/user/alice/mounted", "--workers", 2]
    words = ["submit", "--deploy-mode", "cluster", "train", "small-images", *where, *words_of(exact_settings)]
    done = command(*words, env=user_environment(HADOOP_CONF_DIR=str(settings)))
    assert done.returncode == 0, done.stderr
    assert weights_of(home / "mounted") == weights_of(exact_run)
    # A copy for this job alone would lie in a staging folder, and would miss the nodes' caches.
    fetched = "".join(cluster.log(node).read_text() for node in NODES)
    assert not re.search(r"\.sparkStaging/\S+/environment-", fetched)


@pytest.fixture(scope="module")
def s3_settings(dataset, tmp_path_factory):
    """The Hadoop settings of a bucket with a dataset. Only this process has them otherwise."""
    with s3proxy(tmp_path_factory.mktemp("s3"), "private") as variables:
        settings = {
            "fs.s3a.endpoint": variables["AWS_ENDPOINT_URL"],
            "fs.s3a.access.key": variables["AWS_ACCESS_KEY_ID"],
            "fs.s3a.secret.key": variables["AWS_SECRET_ACCESS_KEY"],
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(hadoop_settings.JOB_VARIABLE, json.dumps(settings))
            copied(dataset, locate("s3a://private/data"))
        yield settings
    location._connect.cache_clear()


@pytest.mark.parametrize("way", ["submit", "spark-submit"])
def test_a_jobs_own_settings_reach_the_submitter_the_driver_and_the_workers(
    way, s3_settings, archive, exact_settings, exact_run
):
    # A process that misses the settings finds nobody at this address.
    nowhere = {"AWS_ENDPOINT_URL": f"http://{free_address()}", "AWS_EC2_METADATA_DISABLED": "true"}
    settings = {f"spark.hadoop.{name}": value for name, value in s3_settings.items()}
    settings |= {f"spark.executorEnv.{name}": value for name, value in nowhere.items()}
    options = [word for name, value in settings.items() for word in ("--conf", f"{name}={value}")]
    run = f"s3a://private/{way}"
    job = ["small-images", "--data", "s3a://private/data", "--run", run, "--workers", 2, *words_of(exact_settings)]
    if way == "submit":
        done = command("submit", *options, "train", *job, env=user_environment(**nowhere))
    else:
        words = ["--master", "local[2]", *options, ROOT / "jobs" / "train.py", *job]
        done = command(*words, program="spark-submit", env=user_environment(**nowhere))
    assert done.returncode == 0, done.stdout + done.stderr
    assert weights_of(run) == weights_of(exact_run)
