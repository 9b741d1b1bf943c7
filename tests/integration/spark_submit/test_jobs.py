"""Whole commands, each with a Spark of its own."""

from concurrent.futures import ThreadPoolExecutor

import psutil

import sparkdl_sync as sds
from tests import support
from tests.spark_ports import assert_private
from tests.support import ROOT, command, has_ended, status_of, train_locally, wait_until, weights_of, words_of

SETTINGS = {"device": "cpu", "batch_size": 16, "micro_batch": 8, "epochs": 1, "image.size": 64, "exact": True}


def submit(job, *words):
    done = command("--master", "local[2]", ROOT / "jobs" / job, *words, program="spark-submit")
    assert done.returncode == 0, done.stdout + done.stderr


def test_spark_submit_trains_resnet50_with_horovod_and_loader_processes_to_the_weights_that_threads_give(tmp_path):
    data, folder = tmp_path / "data", tmp_path / "run"
    submit("prepare.py", support.shared_data("flowers"), data)
    words = ["--data", data, "--run", folder, "--workers", 2, "loader.processes=2", "exchange.shared_memory=false"]
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(submit, "train.py", "imagenet-1h", *words, *words_of(SETTINGS))
        wait_until(lambda: status_of(folder).get("step") or (job.done() and job.result()), 300)
        workers = [psutil.Process(worker["pid"]) for worker in status_of(folder)["workers"]]
        loaders = [process.pid for worker in workers for process in worker.children(recursive=True)]
        assert_private(next(parent for parent in workers[0].parents() if parent.name() == "java"))
        job.result()
    # Each of the two workers has a reader and two decoders.
    assert len(loaders) == 6
    assert all(map(has_ended, loaders))

    run = sds.load(folder)
    assert (run.status["backend"], run.metrics["val_count"], run.model.fc.weight.shape) == ("horovod", 200, (5, 2048))
    losses = run.history["train_loss"]
    assert losses.tail(8).mean() < losses.head(8).mean() - 0.05
    in_threads = train_locally(data, tmp_path / "threads", 2, "imagenet-1h", **SETTINGS)
    assert weights_of(run) == weights_of(in_threads)
