import contextlib
import dataclasses
import threading

import pytest

from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.hardware import deal_gpus
from sparkdl_sync.cluster.launch.hub import Hub
from sparkdl_sync.cluster.launch.local import LocalLauncher
from sparkdl_sync.errors import UsageError, WorkerError
from tests.support import has_ended, wait_until


def test_results_and_output_come_back_by_rank():
    events, large = [], bytes(3_000_000)
    results = run_gang(LocalLauncher(3, "cpu"), "tests.cluster.launch.workers:report", large, events.append)
    assert results == [(large, rank, "lo") for rank in range(3)]
    assert sorted((e["from"], e["text"]) for e in events[1:]) == [(rank, f"hello from {rank}") for rank in range(3)]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", r"rank 1\):\nTraceback.*workers.py.*KeyError: 'the real cause'"),
        ("late", "KeyError: 'the real cause'"),
        ("killed", "SIGKILL.*last words"),
    ],
)
def test_the_cause_is_reported_with_its_rank_and_no_process_survives(how, message):
    events = []
    with pytest.raises(WorkerError, match=f"(?s){message}") as caught:
        run_gang(LocalLauncher(2, "cpu"), "tests.cluster.launch.workers:misbehave", how, events.append)
    assert caught.value.rank == 1
    pids = [pid for event in events for pid in event.get("pids", [])]
    assert len(pids) == 4
    wait_until(lambda: all(map(has_ended, pids)), 10)


def test_what_cannot_be_pickled_is_refused_before_any_launch():
    with pytest.raises(UsageError, match="cannot be sent"):
        run_gang(LocalLauncher(1, "cpu"), "tests.cluster.launch.workers:report", threading.Lock(), print)


def test_the_rendezvous_answers_only_to_its_secret():
    with contextlib.closing(Hub("127.0.0.1", "127.0.0.1")) as hub:
        ours, other = hub.rendezvous, dataclasses.replace(hub.rendezvous, secret="guess")
        ours.put("key", b"value")
        with contextlib.suppress(ConnectionError):
            other.put("key", b"forged")
        assert (other.peek("key"), ours.peek("key")) == (None, b"value")


def test_each_local_worker_gets_its_own_gpu_or_the_run_is_refused():
    assert deal_gpus("auto", ["a", "b", "c"], 2) == [("a",), ("b",)]
    assert deal_gpus("auto", [], 2) == deal_gpus("cpu", ["a"], 2) == [(), ()]
    with pytest.raises(UsageError, match="--workers 1"):
        deal_gpus("auto", ["a"], 2)
    with pytest.raises(UsageError, match="no GPU"):
        deal_gpus("cuda", [], 1)
