"""Which failures are worth another attempt."""

import re

import pytest

from sparkdl_sync.cluster.launch.control import Disconnected, Exited
from sparkdl_sync.cluster.launch.failures import cause, with_launchers_reason
from sparkdl_sync.cluster.spark.job_errors import explain_gang
from sparkdl_sync.errors import DivergedError, RunStoppedError, UsageError, WorkerError, WorkerLostError
from tests.cluster.launch import workers
from tests.cluster.launch.messages import raised
from tests.support import call_in_workers

PEER = raised("HorovodInternalError: Connection closed by peer")


@pytest.mark.parametrize(
    ("failure", "kind", "words"),
    [
        (raised("ValueError: mine", 1), WorkerError, "ValueError: mine"),
        (
            raised("OutOfMemoryError: CUDA out of memory. Tried to", 1),
            WorkerError,
            "ran out of GPU memory",
        ),
        (raised("RuntimeError: DefaultCPUAllocator: can't allocate memory", 1), WorkerError, "--memory-per-worker"),
        (Exited(1, -9, out_of_memory=True), WorkerError, "out of host memory, and the kernel killed it"),
        (Exited(1, -9), WorkerLostError, "killed by SIGKILL"),
        (Exited(1, -11), WorkerLostError, "killed by SIGSEGV"),
        (Disconnected(1), WorkerLostError, "Worker 1 on b was lost"),
    ],
)
def test_the_cause_decides_and_never_a_survivors_error(failure, kind, words):
    error = cause([PEER, failure], {0: "a", 1: "b"})
    assert (type(error), error.rank) == (kind, 1)
    assert words in str(error)


@pytest.mark.parametrize(
    ("spark_says", "kind", "words"),
    [
        (
            "Container killed by YARN for exceeding physical memory limits. 7.1 GB of 7 GB",
            WorkerError,
            "memoryOverhead",
        ),
        ("Container container_1 on host: b was preempted.", WorkerLostError, "was preempted"),
    ],
)
def test_sparks_reason_for_a_lost_executor_is_used(spark_says, kind, words):
    failure = RuntimeError(
        f"SparkException: Job aborted.\nExecutorLostFailure (executor 2 exited) Reason: {spark_says}"
    )
    error = with_launchers_reason(WorkerLostError("Worker 1 was lost."), explain_gang(failure))
    assert type(error) is kind
    assert words in str(error)


def test_a_job_that_someone_cancelled_is_not_launched_again():
    assert isinstance(explain_gang(RuntimeError("SparkException: Job 3 cancelled from the Web UI")), RunStoppedError)


def test_a_worker_that_really_runs_out_of_memory_is_told_so():
    with pytest.raises(WorkerError, match=r"ran out of host memory\. Raise --memory-per-worker"):
        call_in_workers(1, workers.allocate, 2**60)


def test_an_operation_that_cannot_be_exact_is_named_with_the_fixes():
    failure = raised(
        "RuntimeError: put_ does not have a deterministic implementation, but you set "
        "'torch.use_deterministic_algorithms(True)'. You can turn off determinism just for this operation"
    )
    assert re.search(r"called put_, .* Replace the layer .* drop exact=true.* device=cpu", str(cause([failure], {})))
    assert "exact=true" not in str(cause([failure], {}, own_loop=True))


def test_tensors_on_two_devices_are_explained():
    failure = raised("RuntimeError: Expected all tensors to be on the same device, but found at least two devices, ")
    assert re.search(r"register_buffer.*\.to\(outputs\.device\)", str(cause([failure], {})))


def test_advice_on_gpu_memory_says_what_changes_the_result_and_only_to_a_run():
    failure = raised("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.")
    assert re.search("cuda_graph=false.*micro_batch.*new run folder.*init_from", str(cause([failure], {})))
    assert not re.search("cuda_graph|micro_batch", str(cause([failure], {}, own_loop=True)))


@pytest.mark.parametrize("crashed", [True, False])
def test_a_worker_may_report_a_loss_as_a_crash(crashed):
    failure = raised("A decoder died.", error_kind=WorkerLostError.kind, crashed=crashed)
    assert cause([failure], {}).crashed is crashed


@pytest.mark.parametrize("error_class", [UsageError, RunStoppedError, DivergedError, WorkerLostError, WorkerError])
def test_an_error_of_our_own_keeps_its_kind_on_the_way_to_the_driver(error_class):
    with pytest.raises(error_class) as caught:
        call_in_workers(1, workers.raise_error, error_class("Any words."))
    assert type(caught.value) is error_class
    assert str(caught.value) == "Any words."
