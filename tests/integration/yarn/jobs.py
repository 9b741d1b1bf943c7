"""Submits jobs to the test cluster, and asks it about them."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import psutil

from deploy.testcluster.settings import NODES
from sparkdl_sync.cluster.spark.installation import java
from tests.spark_ports import assert_private, jvms_under
from tests.support import BIN, ROOT, command, seen_by_shuffling_job, status_of, user_environment, wait_until

CONTAINER_VARIABLES = ("yarn.appMasterEnv", "executorEnv")


def submit(*words):
    return command("submit", *words)


def submit_shuffling_job(spark_home, variables, *options):
    """Run shuffling_job.py, and give what it saw. Nothing is packed: the nodes use our own Spark and Python."""
    settings = {
        "spark.yarn.jars": f"local:{spark_home}/jars/*",
        "spark.pyspark.python": sys.executable,
        "spark.yarn.appMasterEnv.PYTHONPATH": ROOT,
        **{f"spark.{where}.JAVA_HOME": Path(java()).resolve().parents[1] for where in CONTAINER_VARIABLES},
    }
    words = [word for name, value in settings.items() for word in ("--conf", f"{name}={value}")]
    words += ["--gpus-per-worker", 0, *options, ROOT / "tests" / "shuffling_job.py"]
    done = command("submit", *words, env=variables | {"SPARK_HOME": str(spark_home), "PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    return seen_by_shuffling_job(done.stdout)


@contextlib.contextmanager
def submitted(*words, env=None):
    line = [BIN / "sparkdl-sync", "submit", *map(str, words)]
    with subprocess.Popen(
        line, env=env or user_environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            yield job
        finally:
            job.terminate()


def steps_again(job, run, attempts, workers=2):
    """Wait until a later attempt than this one has taken some steps, and give the run's status."""

    def has_gang():
        assert job.poll() is None, job.communicate()
        status = status_of(run)
        return status.get("attempts", 0) > attempts and len(status["workers"]) == workers and status

    first = wait_until(has_gang, 600)["step"]
    return wait_until(lambda: (status := has_gang()) and status["step"] > first + 10 and status)


def jvm_above(cluster, pid):
    """Give the executor or the application master that started a process."""
    process = next(parent for parent in psutil.Process(pid).parents() if parent.name() == "java")
    assert process.cwd().startswith(f"{cluster.root}/node")
    return process


def assert_running_job_is_private(cluster):
    """Try every port of a driver in cluster mode and of its two executors, as soon as each has started its Python."""

    def with_python():
        with contextlib.suppress(psutil.NoSuchProcess):
            jvms = jvms_under(*map(cluster.process, NODES))
            jvms = [jvm for jvm in jvms if any(child.name().startswith("python") for child in jvm.children())]
            return len(jvms) == 3 and jvms

    for jvm in wait_until(with_python, 600):
        assert_private(jvm)


def applications(cluster):
    return (cluster.ask_yarn("apps")["apps"] or {}).get("app", [])


def application_in(messages):
    found = re.search(r"application_\d+_\d+", messages)
    assert found, messages
    return found[0]


def final_status(cluster, messages):
    def decided():
        status = cluster.ask_yarn(f"apps/{application_in(messages)}")["app"]["finalStatus"]
        return status != "UNDEFINED" and status

    return wait_until(decided, 30)
