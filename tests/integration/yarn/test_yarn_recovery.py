import contextlib
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sparkdl_sync.runs import lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage.retries import retrying
from tests.integration.yarn.jobs import final_status, jvm_above, steps_again, submit, submitted
from tests.support import (
    ENDLESS,
    assert_finishes_like_an_undisturbed_run,
    status_of,
    wait_until,
    words_of,
)


def reports_in(home):
    folder = home / ".sparkdl-sync" / "reports"
    return "".join((folder / entry.name).read().decode() for entry in folder.list() if entry.name.endswith(".json"))


@pytest.mark.parametrize("shard", ["none", pytest.param("all", marks=pytest.mark.cluster)])
def test_a_run_survives_its_container_the_namenode_and_its_driver_and_stops_with_a_checkpoint(
    cluster, home, archive, dataset, hdfs_dataset, tmp_path, shard
):
    run, settings = home / f"survivor-{shard}", ENDLESS | {"device": "auto", "recovery.stall_seconds": 12}
    where = ["--data", hdfs_dataset, "--run", run, "--workers", 2, f"shard={shard}"]

    with submitted("--deploy-mode", "cluster", "train", "small-images", *where, *words_of(settings)) as job:
        status = steps_again(job, run, 0)
        jvm_above(cluster, status["workers"][1]["pid"]).kill()
        status = steps_again(job, run, status["attempts"])

        cluster.stop_daemon("namenode")
        time.sleep(settings["recovery.stall_seconds"] + 2)
        cluster.start_daemon("namenode")
        with retrying(120, print):
            assert steps_again(job, run, 0)["attempts"] == status["attempts"]
            # The driver's output travels through HDFS too, and what it has not yet sent would die with it.
            wait_until(lambda: f"Waiting for {run}" in reports_in(home))

        jvm_above(cluster, lease.holder(RunFolder(run).leases)["pid"]).kill()
        steps_again(job, run, status["attempts"])
        assert lease.holder(RunFolder(run).leases)["application_attempt"] == 2
        job.terminate()
        _, messages = job.communicate()
    assert (job.returncode, final_status(cluster, messages)) == (75, "FAILED"), messages
    assert "ExecutorLostFailure" in messages
    assert f"Waiting for {run}" in messages
    assert f"Stopped, with a checkpoint of step {status_of(run)['step']:,}" in messages

    assert_finishes_like_an_undisturbed_run(hdfs_dataset, run, settings, dataset, tmp_path)


@pytest.mark.cluster
def test_a_run_survives_three_drivers_that_are_lost_far_enough_apart(cluster, home, archive, hdfs_dataset):
    """Only Python is killed, so Spark's own shutdown decides whether there is another attempt."""
    run = home / "orphan"
    options = ["--deploy-mode", "cluster", "--conf", "spark.yarn.am.attemptFailuresValidityInterval=5s"]
    where = ["--data", hdfs_dataset, "--run", run, "--workers", 1]
    with submitted(*options, "train", "small-images", *where, *words_of(ENDLESS)) as job:
        status = steps_again(job, run, 0, workers=1)
        for attempt in (1, 2, 3):
            holder = lease.holder(RunFolder(run).leases)
            assert holder["application_attempt"] == attempt
            assert jvm_above(cluster, holder["pid"])
            psutil.Process(holder["pid"]).kill()
            status = steps_again(job, run, status["attempts"], workers=1)
        job.terminate()
        _, messages = job.communicate()
    assert job.returncode == 75, messages


SLOW_SCRIPT = """
import sys, time
import sparkdl_sync as sds

try:
    sds.prepare(sds.__path__[0] + "/sample", "data")
except sds.UsageError as refusal:
    print(refusal, file=sys.stderr)
time.sleep(50)
print(sds.run(lambda: 7, workers=1))
"""


@pytest.mark.cluster
def test_a_driver_that_is_slow_to_start_spark_is_not_timed_out_and_writes_nothing_in_its_container(
    cluster, archive, tmp_path
):
    script = tmp_path / "slow.py"
    script.write_text(SLOW_SCRIPT)
    done = submit("--deploy-mode", "cluster", "--workers", 1, "--conf", "spark.yarn.am.waitTime=40s", script)
    assert (done.returncode, done.stdout, final_status(cluster, done.stderr)) == (0, "[7]\n", "SUCCEEDED"), done.stderr
    assert "YARN deletes that folder" in done.stderr


@pytest.mark.cluster
def test_an_executor_that_fails_at_every_attempt_is_named_and_replaced(
    cluster, home, archive, dataset, hdfs_dataset, tmp_path
):
    run, settings = home / "bad-executor", ENDLESS | {"device": "auto"}
    where = ["--data", hdfs_dataset, "--run", run, "--workers", 2]
    with submitted("train", "small-images", *where, *words_of(settings)) as job:
        status = steps_again(job, run, 0)
        bad = jvm_above(cluster, status["workers"][1]["pid"])
        with crashing_workers_of(bad):
            status = steps_again(job, run, status["attempts"])
        assert bad not in [jvm_above(cluster, worker["pid"]) for worker in status["workers"]]
        executor = bad.cmdline()[bad.cmdline().index("--executor-id") + 1]
        job.terminate()
        _, messages = job.communicate()
    assert job.returncode == 75, messages
    assert messages.count("was killed by SIGSEGV") == 2
    assert re.search(rf"Left out because workers failed there: executor {executor} on \S+, with the GPU GPU-", messages)

    assert_finishes_like_an_undisturbed_run(hdfs_dataset, run, settings, dataset, tmp_path)


@contextlib.contextmanager
def crashing_workers_of(executor):
    """Within the block, give each worker that an executor starts a segmentation fault."""
    is_over = threading.Event()

    def crash():
        while not is_over.wait(0.2):
            for process in executor.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if "launch.child" in " ".join(process.cmdline()):
                        process.send_signal(signal.SIGSEGV)

    with ThreadPoolExecutor(1) as pool:
        crashing = pool.submit(crash)
        try:
            yield
        finally:
            is_over.set()
        crashing.result()
