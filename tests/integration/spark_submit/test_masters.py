"""A Spark of our own, beside a site's SPARK_HOME and on a site's standalone master."""

import contextlib
import subprocess
import sys

import psutil
import pyspark
import pytest

from deploy.testcluster.ports import free_address
from sparkdl_sync.cluster.spark.installation import encode_properties, spark_home
from tests.support import ROOT, answers, seen_by_shuffling_job, spark_home_of, user_environment, wait_until

SECRET = {"spark.authenticate": "true", "spark.authenticate.secret": "hush-hush"}


def shuffle_on(master, **variables):
    line = [sys.executable, ROOT / "tests" / "shuffling_job.py", master]
    variables = user_environment(PYTHONPATH=str(ROOT), PYSPARK_PYTHON=sys.executable, **variables)
    done = subprocess.run(line, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return seen_by_shuffling_job(done.stdout), done.stderr


def test_with_spark_35_at_spark_home_an_embedded_spark_is_pips_and_is_private(petastorm_python, tmp_path):
    home = tmp_path / "spark"
    (home / "conf").mkdir(parents=True)
    (home / "conf" / "spark-defaults.conf").write_text("spark.hadoop.fs.s3a.secret.key hush-hush\n")
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(spark_home_of(petastorm_python) / name)
    seen, _ = shuffle_on("local[2]", SPARK_HOME=str(home))
    assert (seen["version"], seen["answers"]) == (pyspark.__version__, ["hung up", "turned away"])
    assert seen["settings"]["spark.hadoop.fs.s3a.secret.key"] == "hush-hush"
    assert "hush" not in seen["command"]


@contextlib.contextmanager
def standalone(folder, settings):
    """Run a master and a worker on loopback, and give the master's address."""
    (folder / "daemons.conf").write_bytes(encode_properties(settings | {"spark.master.rest.enabled": "false"}))
    address = free_address()
    arguments = {
        "master.Master": ["--port", address.partition(":")[2]],
        "worker.Worker": ["--cores", 1, "--work-dir", folder / "work", f"spark://{address}"],
    }
    variables = user_environment(SPARK_HOME=str(spark_home()), SPARK_DAEMON_JAVA_OPTS="-XX:TieredStopAtLevel=1")
    daemons = []
    try:
        for name, own in arguments.items():
            line = [spark_home() / "bin" / "spark-class", f"org.apache.spark.deploy.{name}", "--host", "127.0.0.1"]
            line += ["--webui-port", 0, "--properties-file", folder / "daemons.conf", *own]
            daemons.append(psutil.Popen(list(map(str, line)), env=variables))
            wait_until(lambda: answers(address))
        yield f"spark://{address}"
    finally:
        for daemon in daemons:
            for process in [*daemon.children(recursive=True), daemon]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            daemon.wait()


@pytest.mark.cluster
def test_a_master_without_a_secret_still_runs_the_job_and_the_user_is_told_that_it_is_open(tmp_path):
    with standalone(tmp_path, {}) as master:
        seen, said = shuffle_on(master)
    assert seen["answers"] == ["hung up", "served"]
    assert "open to whoever reaches its ports" in said


@pytest.mark.cluster
@pytest.mark.parametrize("of_daemons", [{}, {"spark.network.crypto.enabled": "true"}], ids=["sasl", "aes"])
def test_with_the_masters_secret_the_job_is_encrypted(of_daemons, tmp_path):
    (tmp_path / "spark-defaults.conf").write_bytes(encode_properties(SECRET))
    with standalone(tmp_path, SECRET | of_daemons) as master:
        seen, said = shuffle_on(master, SPARK_CONF_DIR=str(tmp_path))
    assert seen["answers"] == ["hung up", "turned away"]
    assert seen["settings"]["spark.network.crypto.enabled"] == "true"
    logs = [file.read_text() for file in tmp_path.glob("work/*/*/stderr")]
    assert logs
    assert "hush" not in "".join([said, seen["command"], *logs])
