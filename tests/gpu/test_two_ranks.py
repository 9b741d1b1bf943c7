"""Real sums between two ranks. On a machine with one GPU, the two share it."""

import importlib.util

import pytest
import torch

from deploy.local_launcher import LocalLauncher
from deploy.sparkless import Call
from sparkdl_sync.cluster.launch import hardware, preflight, supervisor
from sparkdl_sync.cluster.launch.gang import run_gang
from tests.gpu.workers import sum_and_train
from tests.support import train_locally, weights_of

BACKENDS = ["torch", *(["horovod"] if importlib.util.find_spec("horovod") else [])]
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", BACKENDS)]


@pytest.fixture(autouse=True)
def two_devices(device, backend, monkeypatch):
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then sum over sockets."""
    if device == "cuda" and backend == "horovod" and not importlib.import_module("horovod.torch").nccl_built():
        pytest.skip("Horovod was built without NCCL; run `sparkdl-sync install-horovod --nccl`")
    gpus, environment = hardware.host_gpus(), supervisor._environment

    def as_two_hosts(placement, *rest):
        return environment(placement, *rest) | {
            "NCCL_HOSTID": f"host-{placement.rank_info.rank}",
            "NCCL_IB_DISABLE": "1",
        }

    if device == "cuda" and len(gpus) == 1:
        monkeypatch.setattr(hardware, "host_gpus", lambda: 2 * gpus)
        monkeypatch.setattr(preflight, "_shared_gpus", lambda _: [])
        monkeypatch.setattr(supervisor, "_environment", as_two_hosts)


def test_sums_are_right_and_compression_leaves_both_ranks_with_the_same_weights(device, backend):
    first, second = run_gang(LocalLauncher(2, device), Call(sum_and_train, backend), print)
    assert first["sum"] == second["sum"] == [3 * index for index in range(1000)]
    for compression in ("none", "float16", "powersgd"):
        torch.testing.assert_close(first[compression], second[compression], rtol=0, atol=0)
    plain, halved = (first[compression] - first["start"] for compression in ("none", "float16"))
    assert 0 < (halved - plain).norm() < 0.05 * plain.norm()
    assert first["notices"] == second["notices"] == []


@pytest.mark.parametrize("compression", ["none", "powersgd"])
def test_an_exact_run_on_two_ranks_equals_that_on_one(dataset, exact_settings, tmp_path, device, backend, compression):
    settings = exact_settings | {"device": device, "backend": backend, "compression": compression}
    settings["exchange"] = {"shared_memory": False, "bucket_mb": 0.05}
    one, two = (train_locally(dataset, tmp_path / str(workers), workers, **settings) for workers in (1, 2))
    assert weights_of(one) == weights_of(two)
    assert two.metrics["val_top1"] > 0.9


def test_an_exact_run_that_is_sharded_equals_a_whole_one(dataset, exact_settings, tmp_path, device, backend):
    settings = exact_settings | {"device": device, "backend": backend, "ema": 0.9, "clip_norm": 1, "max_steps": 6}
    settings["exchange"] = {"shared_memory": False}
    train_locally(dataset, tmp_path / "sharded", 2, shard="optimizer", **settings | {"max_steps": 3})
    sharded = train_locally(dataset, tmp_path / "sharded", 2, shard="all", **settings)
    assert weights_of(sharded) == weights_of(train_locally(dataset, tmp_path / "whole", 1, **settings))
