import threading
import time

import pytest

from deploy.local_launcher import LocalLauncher
from deploy.sparkless import Call
from sparkdl_sync.cluster.launch.control import Cleared, Output
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.hardware import deal_gpus
from sparkdl_sync.errors import RunBusyError, UsageError, WorkerError
from sparkdl_sync.runs.messages import Notice, WriteRequest
from tests.cluster.launch import workers
from tests.forking import ForkedLauncher
from tests.support import call_in_workers, has_ended, wait_until


@pytest.mark.parametrize("launcher", [LocalLauncher, ForkedLauncher])
def test_results_and_output_come_back_by_rank(launcher):
    messages = []
    large = bytes(3_000_000)
    results = run_gang(launcher(3, "cpu"), Call(workers.report, large), messages.append)
    assert results == [(large, rank, "lo") for rank in range(3)]
    assert isinstance(messages[0], Cleared)
    assert sorted(messages[1:], key=str) == [Output(rank, f"hello from {rank}") for rank in range(3)]


def test_a_worker_writes_only_after_the_driver_has_dealt_with_its_request(tmp_path):
    seen = []

    def on_message(message):
        if isinstance(message, WriteRequest):
            time.sleep(0.3)
        seen.append((type(message), (tmp_path / "file").exists()))

    call_in_workers(1, workers.write_when_allowed, tmp_path / "file", on_message)
    assert seen == [(Cleared, False), (Notice, False), (WriteRequest, False)]
    assert (tmp_path / "file").exists()


def test_a_worker_whose_request_is_refused_never_writes(tmp_path):
    def on_message(message):
        if isinstance(message, WriteRequest):
            raise RunBusyError("Another driver has the run.")

    with pytest.raises(RunBusyError):
        call_in_workers(1, workers.write_when_allowed, tmp_path / "file", on_message)
    assert not (tmp_path / "file").exists()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", r"rank 1\):\nTraceback.*workers.py.*KeyError: 'the real cause'"),
        ("late", "KeyError: 'the real cause'"),
        ("killed", "SIGKILL.*last words"),
    ],
)
def test_the_cause_is_reported_with_its_rank_and_no_process_survives(how, message):
    messages = []
    with pytest.raises(WorkerError, match=f"(?s){message}") as caught:
        run_gang(LocalLauncher(2, "cpu"), Call(workers.misbehave, how), messages.append)
    assert caught.value.rank == 1
    pids = [pid for message in messages if isinstance(message, workers.Started) for pid in message.pids]
    assert len(pids) == 4
    wait_until(lambda: all(map(has_ended, pids)), 10)


def test_what_cannot_be_pickled_is_refused_before_any_launch():
    with pytest.raises(UsageError, match="cannot be sent"):
        call_in_workers(1, workers.report, threading.Lock())


def test_each_local_worker_gets_its_own_gpu_or_the_run_is_refused():
    assert deal_gpus("auto", ["a", "b", "c"], 2) == [("a",), ("b",)]
    assert deal_gpus("auto", [], 2) == deal_gpus("cpu", ["a"], 2) == [(), ()]
    with pytest.raises(UsageError, match="--workers 1"):
        deal_gpus("auto", ["a"], 2)
    with pytest.raises(UsageError, match="no GPU"):
        deal_gpus("cuda", [], 1)
