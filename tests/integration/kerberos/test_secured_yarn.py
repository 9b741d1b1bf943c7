"""Jobs on YARN and HDFS that are both secured, under a host name, with tokens that expire within minutes."""

import sys
import time

import pytest

from deploy.testcluster.daemons import Cluster
from deploy.testcluster.old_java import java_8
from sparkdl_sync.storage import kerberos, locate, location
from tests.integration.yarn.jobs import (
    application_in,
    assert_running_job_is_private,
    jvm_above,
    steps_again,
    submit_shuffling_job,
    submitted,
)
from tests.support import (
    ENDLESS,
    assert_finishes_like_an_undisturbed_run,
    command,
    copied,
    require,
    spark_home_of,
    status_of,
    user_environment,
    words_of,
)

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1500)]
SHELL = "org.apache.hadoop.fs.FsShell"
LIFETIME_SECONDS = 240
SETTINGS = ENDLESS | {"device": "auto", "epochs": 1_000_000}


@pytest.fixture(scope="module")
def cluster(realm):
    """This process logs in with alice's keytab. A command has no credentials but those that its test gives it."""
    require("micromamba")
    cluster = Cluster(realm.folder / "cluster", "localhost", realm.variables | {"JAVA_HOME": str(java_8())})
    settings = {
        # On few cores, to encrypt the packed environment for two nodes would take longer than a token lives.
        "dfs.data.transfer.protection": "authentication",
        "dfs.namenode.delegation.token.max-lifetime": LIFETIME_SECONDS * 1000,
        "dfs.namenode.delegation.token.renew-interval": LIFETIME_SECONDS * 1000 // 2,
    }
    try:
        cluster.start_hdfs(realm.hadoop_settings() | settings, yarn=True)
        superuser = user_environment(**realm.log_in("hdfs/localhost"))
        cluster.run(SHELL, "-mkdir", "-p", "/user/alice", env=superuser)
        cluster.run(SHELL, "-chown", "alice", "/user/alice", env=superuser)
        keytab = {kerberos.KEYTAB: str(realm.users_keytab), kerberos.PRINCIPAL: "alice"}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (cluster.environment | realm.variables | keytab).items():
                patch.setenv(name, value)
            yield cluster
    finally:
        cluster.destroy()
        location._connect.cache_clear()


@pytest.fixture(scope="module")
def data(cluster, dataset):
    return copied(dataset, locate("hdfs:///user/alice/data"))


@pytest.fixture
def anonymous():
    return user_environment(**{kerberos.KEYTAB: "", kerberos.PRINCIPAL: ""})


def test_with_a_keytab_a_run_outlives_its_tokens_and_relaunches_on_a_new_executor(
    realm, cluster, data, dataset, anonymous, tmp_path
):
    run = data.parent / "with-keytab"
    options = ["--deploy-mode", "cluster", "--keytab", realm.users_keytab, "--principal", "alice"]
    where = ["--data", data, "--run", run, "--workers", 2]
    with submitted(*options, "train", "small-images", *where, *words_of(SETTINGS), env=anonymous) as job:
        status = steps_again(job, run, 0)
        assert_running_job_is_private(cluster)
        # Every token that the containers were started with was made before now.
        time.sleep(LIFETIME_SECONDS + 5)
        jvm_above(cluster, status["workers"][1]["pid"]).kill()
        steps_again(job, run, status["attempts"])
        job.terminate()
        _, messages = job.communicate()
    assert job.returncode == 75, messages
    assert f"Stopped, with a checkpoint of step {status_of(run)['step']:,}. It got SIGTERM." in messages
    assert "expires" not in messages
    assert_finishes_like_an_undisturbed_run(data, run, SETTINGS, dataset, tmp_path)


@pytest.mark.parametrize(("spark", "mode", "has_keytab"), [("3.5", "cluster", True), ("4.", "client", False)])
def test_a_job_is_private(spark, mode, has_keytab, realm, cluster, anonymous, petastorm_python):
    home = spark_home_of(petastorm_python if spark == "3.5" else sys.executable)
    options = ["--keytab", realm.users_keytab, "--principal", "alice"] if has_keytab else []
    variables = anonymous if has_keytab else anonymous | realm.log_in("alice")
    seen = submit_shuffling_job(home, variables, "--deploy-mode", mode, *options)
    assert (seen["version"].startswith(spark), seen["answers"]) == (True, ["hung up", "turned away"])


@pytest.mark.parametrize("mode", ["cluster", "client"])
def test_without_one_it_stops_with_a_checkpoint_before_they_expire(mode, realm, cluster, data, anonymous):
    run = data.parent / f"with-ticket-{mode}"
    where = ["--data", data, "--run", run, "--workers", 2]
    words = ["submit", "--deploy-mode", mode, "train", "small-images", *where, *words_of(SETTINGS)]
    done = command(*words, env=anonymous | realm.log_in("alice"))
    status = status_of(run)
    assert (done.returncode, status.get("state"), status.get("attempts")) == (75, "stopped", 1), done.stderr
    assert f"Stopped, with a checkpoint of step {status['step']:,}. The HDFS delegation token expires" in done.stderr
    application = cluster.ask_yarn(f"apps/{application_in(done.stderr)}")["app"]
    assert application["user"] == "alice"
    assert status["updated"] < application["startedTime"] / 1000 + LIFETIME_SECONDS
