import time

import psutil

import sparkdl_sync as sds
from sparkdl_sync.runs import lease
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage.retries import retrying
from tests.integration.yarn.jobs import final_status, submitted
from tests.support import ENDLESS, status_of, train_locally, wait_until, weights_of, words_of


def test_a_run_survives_its_container_the_namenode_and_its_driver_and_stops_with_a_checkpoint(
    cluster, home, archive, dataset, hdfs_dataset, tmp_path
):
    run, settings = home / "survivor", ENDLESS | {"device": "auto", "recovery.stall_seconds": 12}
    where = ["--data", hdfs_dataset, "--run", run, "--workers", 2]

    def steps_again(attempts, workers=2):
        def has_gang():
            assert job.poll() is None, job.communicate()
            status = status_of(run)
            return status.get("attempts", 0) > attempts and len(status["workers"]) == workers and status

        first = wait_until(has_gang, 400)["step"]
        return wait_until(lambda: (status := has_gang()) and status["step"] > first + 10 and status)

    def kill_jvm_above(pid):
        process = next(parent for parent in psutil.Process(pid).parents() if parent.name() == "java")
        assert process.cwd().startswith(f"{cluster.root}/node")
        process.kill()

    with submitted("--deploy-mode", "cluster", "train", "small-images", *where, *words_of(settings)) as job:
        status = steps_again(0)
        kill_jvm_above(status["workers"][1]["pid"])
        status = steps_again(status["attempts"])

        cluster.stop_daemon("namenode")
        time.sleep(settings["recovery.stall_seconds"] + 2)
        cluster.start_daemon("namenode")
        with retrying(120, print):
            assert steps_again(0)["attempts"] == status["attempts"]

        kill_jvm_above(lease.holder(RunFolder(run).leases)["pid"])
        steps_again(status["attempts"])
        assert lease.holder(RunFolder(run).leases)["application_attempt"] == 2
        job.terminate()
        _, messages = job.communicate()
    assert (job.returncode, final_status(cluster, messages)) == (75, "FAILED"), messages
    assert "ExecutorLostFailure" in messages
    assert f"Waiting for {run}" in messages
    assert f"Stopped, with a checkpoint of step {status_of(run)['step']:,}" in messages

    settings |= {"device": "cpu", "max_steps": status_of(run)["step"] + 3}
    train_locally(hdfs_dataset, run, 1, **settings)
    undisturbed = train_locally(dataset, tmp_path, 1, **settings)
    assert weights_of(run) == weights_of(undisturbed)
    assert sds.load(str(run)).history.equals(undisturbed.history)
