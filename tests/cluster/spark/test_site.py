"""What Spark's settings say about a site's traffic, and what follows for GPUs and for older builds of Horovod."""

import sys
from types import SimpleNamespace

import pytest
import torch

from sparkdl_sync.cluster.spark.security import site_of
from sparkdl_sync.engine.comm import horovod_ring, join
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.traffic import Site
from sparkdl_sync.schedule.ranks import assign_ranks
from sparkdl_sync.worker import entries

AES = "spark.network.crypto.enabled"
AUTHENTICATE = "spark.authenticate"
SASL = "spark.authenticate.enableSaslEncryption"
OURS = "spark.sparkdl.encryptedByDefault"


@pytest.mark.parametrize(
    ("true", "version", "expected"),
    [
        ([], "4.0.0", Site("clear")),
        ([AUTHENTICATE], "4.0.0", Site("clear")),
        ([AES], "4.0.0", Site("clear", AES)),
        ([AUTHENTICATE, AES], "4.0.0", Site("encrypted", AES)),
        ([AUTHENTICATE, AES, "spark.shuffle.service.enabled"], "4.0.0", Site("unknown", AES)),
        ([AUTHENTICATE, SASL], "3.5.1", Site("encrypted", SASL)),
        (["spark.ssl.rpc.enabled"], "4.0.0", Site("encrypted", "spark.ssl.rpc.enabled")),
        (["spark.ssl.rpc.enabled"], "3.5.1", Site("clear", "spark.ssl.rpc.enabled")),
        ([AUTHENTICATE, AES, OURS], "4.0.0", Site("encrypted")),
        ([AUTHENTICATE, AES, OURS, "spark.ssl.enabled"], "4.0.0", Site("encrypted", "spark.ssl.enabled")),
        ([AUTHENTICATE, AES, "spark.sparkdl.allowUnencrypted"], "4.0.0", Site("encrypted")),
    ],
)
def test_only_a_sites_own_encryption_is_a_demand(true, version, expected):
    assert site_of({"spark.master": "yarn"} | dict.fromkeys(true, "True"), version) == expected


@pytest.mark.parametrize(
    ("cuda", "words"), [(True, "NCCL cannot encrypt"), (False, "no TLS. Run `sparkdl-sync install")]
)
def test_nccl_and_a_horovod_without_tls_are_clear_across_hosts_and_refused_where_that_is_forbidden(
    cuda, words, monkeypatch
):
    monkeypatch.setattr(horovod_ring, "has_nccl", lambda: True)
    monkeypatch.setattr(horovod_ring, "has_tls", lambda: cuda)
    monkeypatch.setattr(horovod_ring, "HorovodRing", lambda *_: SimpleNamespace(name="horovod", size=2))

    def protection(hosts, site):
        placement = SimpleNamespace(rank_info=assign_ranks(hosts)[0], cuda=cuda, site=site)
        return join.protection_of(join.join(placement, "horovod", print), placement)

    assert protection(["a", "b"], Site("encrypted")) == "clear"
    assert protection(["a", "a"], Site("encrypted", AES)) == "local"
    with pytest.raises(UsageError, match=rf"{AES}.*{words}.*spark\.sparkdl\.allowUnencrypted=true"):
        protection(["a", "b"], Site("encrypted", AES))


def test_a_users_own_process_group_beside_horovod_is_refused_where_it_would_be_in_clear(monkeypatch):
    imported_beforehand = torch.distributed.init_process_group
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # A group changes it.

    def start_group(hosts, site):
        c10d = torch.distributed.distributed_c10d
        with monkeypatch.context() as patch:
            patch.setattr(c10d, "_new_process_group_helper", c10d._new_process_group_helper)
            placement = SimpleNamespace(rank_info=assign_ranks(hosts)[0], cuda=False, site=site)
            entries._suit_existing_scripts(placement, restarts=0)
            imported_beforehand("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        backend = torch.distributed.get_backend()
        torch.distributed.destroy_process_group()
        return backend

    assert start_group(["a", "b"], Site("encrypted")) == "gloo"
    assert start_group(["a", "a"], Site("encrypted", AES)) == "gloo"
    with pytest.raises(UsageError, match=r"spark\.sparkdl\.allowUnencrypted=true"):
        start_group(["a", "b"], Site("encrypted", AES))
