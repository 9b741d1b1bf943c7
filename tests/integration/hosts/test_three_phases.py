import contextlib

import pytest
import torch

from deploy.namespaces import SpreadLauncher
from deploy.sparkless import Call
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.driver.training import train
from sparkdl_sync.storage import locate
from sparkdl_sync.worker.entries import joined
from tests.engine.comm.workers import sums
from tests.support import weights_of

FLOATS = 5_000_000


def sum_of_ones(backend, placement, emit):
    with joined(placement, backend, emit, shared_memory=True) as collective:
        collective.start_sum(ones := torch.ones(FLOATS), "ones").wait()
        return ones.unique().tolist()


@pytest.mark.parametrize("backend", ["horovod", "torch"])
def test_one_copy_of_the_gradients_leaves_a_host_of_two_workers(network, backend):
    """A flat ring of four would send one and a half."""
    before = {host: network.bytes_sent(host) for host in (2, 3)}
    with network.on(1):
        launcher = SpreadLauncher(network, [2, 3, 2, 3])
        assert run_gang(launcher, Call(sum_of_ones, backend), id) == [[4]] * 4
    for host, earlier in before.items():
        assert 1 <= (network.bytes_sent(host) - earlier) / (4 * FLOATS) < 1.05


@pytest.mark.parametrize("shard", ["none", "all"])
def test_hosts_with_unequal_workers_train_the_same_weights(
    network, dataset, exact_settings, exact_run, tmp_path, shard
):
    config = resolve("small-images", exact_settings | {"device": "cpu", "exchange.bucket_mb": 0.05, "shard": shard})
    with network.on(1):
        launcher = SpreadLauncher(network, [2, 3, 3])
        train(config, locate(dataset), locate(tmp_path), 3, lambda _: contextlib.nullcontext(launcher))
    assert weights_of(tmp_path) == weights_of(exact_run)


def test_containers_of_one_host_that_cannot_share_memory_use_the_network(network):
    events = []
    with network.on(1):
        launcher = SpreadLauncher(network, [2, 3], names=["node", "node"])
        assert run_gang(launcher, Call(sums, "torch"), events.append) == [(True, "TorchGroup")] * 2
    assert any("cannot share memory" in getattr(event, "text", "") for event in events)
