"""The published recipe on YARN, from photographs on HDFS to a model, with no setting for privacy."""

import pytest

from tests.integration.yarn.jobs import final_status, submit
from tests.support import command, copied, shared_data, status_of, train_locally, weights_of, words_of, write_dataset

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800)]

SETTINGS = {"batch_size": 16, "micro_batch": 8, "epochs": 1, "exact": True}


def test_imagenet_1h_trains_over_the_encrypted_ring_to_the_weights_of_a_local_run(cluster, home, archive, tmp_path):
    flowers = shared_data("flowers")
    data, run = home / "flowers", home / "flowers-run"
    prepared = submit("prepare", copied(flowers, home / "photographs"), data)
    assert prepared.returncode == 0, prepared.stderr

    # The test cluster's nodes are one host, whose workers would otherwise sum in memory.
    words = ["--data", data, "--run", run, "--workers", 2, "exchange.shared_memory=false", *words_of(SETTINGS)]
    options = ["--deploy-mode", "cluster", "--queue", "training", "--gpus-per-worker", 1]
    trained = submit(*options, "train", "imagenet-1h", *words)
    assert (trained.returncode, final_status(cluster, trained.stderr)) == (0, "SUCCEEDED"), trained.stderr
    status = status_of(run)
    assert (status["backend"], len(status["workers"]), status["step"]) == ("horovod", 2, 25)
    assert status["traffic"] == {"spark": "encrypted", "rendezvous": "encrypted", "gradients": "encrypted"}
    assert "gradients encrypted" in command("status", run).stdout

    local = train_locally(write_dataset(flowers, tmp_path / "data"), tmp_path / "run", 1, "imagenet-1h", **SETTINGS)
    assert weights_of(run) == weights_of(local)
