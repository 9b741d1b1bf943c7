"""NCCL's errors, in the words of the installed library and of the sources of torch and Horovod."""

import ctypes
from importlib import metadata

import pytest

from deploy.sparkless import Call
from sparkdl_sync.cluster.launch import peer_access
from sparkdl_sync.cluster.launch.control import Disconnected, Exited
from sparkdl_sync.cluster.launch.failures import cause
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.driver import attempts
from sparkdl_sync.errors import WorkerError, WorkerLostError
from tests.cluster.launch import workers
from tests.cluster.launch.messages import raised
from tests.support import call_in_workers, train_locally

# The values of ncclResult_t, in nccl.h.
CUDA_ERROR = 1
REMOTE_ERROR = 6
LOCAL_ERRORS = [1, 2, 3, 4, 5]
# Each takes the text of a result.
FORMS = [
    "RuntimeError: NCCL AllReduce failed: {} \nNCCL Last Error: ",
    "RuntimeError: NCCL Async Error: {} \nNCCL Last Error: ",
    "RuntimeError: failed to get async error: {} \nNCCL Last Error: ",
    "RuntimeError: NCCL Send failed in all_to_all: {}",
    "RuntimeError: Failed to initialize NCCL communicator: {}",
    "DistBackendError: NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:77, {}, NCCL version 2.26.2",
    "DistBackendError: NCCL error: {}, NCCL version 2.26.2",
    "HorovodInternalError: ncclCommInitRank failed: {}",
    "HorovodInternalError: NCCL async error: {}",
]
ABORTS = [
    "[rank0]:[E] Aborting process on rank 0 due to error - nccl hit async error: {}",
    "[PG ID 0 PG GUID 0(default_pg) Rank 0] Process group watchdog thread terminated with exception: NCCL error: {}",
    "  what():  NCCL async error: {}",
]


@pytest.fixture(scope="module")
def text_of():
    """Give ncclGetErrorString, which needs no GPU."""
    packages = [*metadata.distributions(name="nvidia-nccl-cu13"), *metadata.distributions(name="nvidia-nccl-cu12")]
    if not packages:
        pytest.skip("this torch came without NCCL")
    nccl = ctypes.CDLL(str(packages[0].locate_file("nvidia/nccl/lib/libnccl.so.2")))
    nccl.ncclGetErrorString.restype = ctypes.c_char_p
    return lambda result: nccl.ncclGetErrorString(result).decode()


@pytest.mark.parametrize("form", FORMS)
def test_a_dead_peer_is_preferred_to_any_error_of_nccls(form, text_of):
    for result in (*LOCAL_ERRORS, REMOTE_ERROR):
        for death in (Exited(1, -9), Disconnected(1)):
            error = cause([raised(form.format(text_of(result))), death], {})
            assert (type(error), error.rank, error.crashed) == (WorkerLostError, 1, False)


@pytest.mark.parametrize("form", FORMS)
def test_with_no_dead_peer_an_error_is_a_loss_only_if_it_is_remote_or_follows_a_step(form, text_of):
    remote = raised(form.format(text_of(REMOTE_ERROR)))
    assert type(cause([remote], {})) is WorkerLostError
    for result in LOCAL_ERRORS:
        failures = [remote, raised(form.format(text_of(result)), rank=1)]
        assert type(cause(failures, {}, has_trained=True)) is WorkerLostError
        error = cause(failures, {})
        assert (type(error), error.rank) == (WorkerError, 1)
        assert "NCCL_DEBUG=INFO gives more" in str(error)
        assert "step" not in str(error)


@pytest.mark.parametrize(
    "message",
    [
        "NCCL operation timed out",
        "Watchdog caught collective operation timeout: NCCL operation timed out",
        "NCCL communicator was aborted after a previous error",
    ],
)
def test_an_error_that_names_no_result_is_nccls_too(message):
    assert cause([raised(f"RuntimeError: {message}"), Exited(1, -9)], {}).rank == 1


@pytest.mark.parametrize(
    "summary",
    [
        "RuntimeError: this model needs NCCL",
        "RuntimeError: NCCL check failed: pass --fast to skip it",
        "RuntimeError: my log has no line 'NCCL AllReduce failed: invalid usage'",
        "ValueError: NCCL operation timed out",
    ],
)
def test_a_users_error_that_mentions_nccl_stays_the_users(summary):
    error = cause([Exited(1, -9), raised(summary)], {}, has_trained=True)
    assert (type(error), str(error)) == (WorkerError, f"Worker 0 failed (rank 0):\n{summary}")


def test_nccl_running_out_of_gpu_memory_is_not_retried(text_of):
    summary = FORMS[0].format(text_of(CUDA_ERROR)) + "Cuda failure 2 'out of memory'"
    error = cause([raised(summary)], {}, has_trained=True)
    assert type(error) is WorkerError
    assert "ran out of GPU memory" in str(error)


@pytest.mark.parametrize("form", ABORTS)
def test_a_survivor_that_a_watchdog_aborted_has_not_crashed(form, text_of):
    line = form.format(text_of(REMOTE_ERROR))
    with pytest.raises(WorkerLostError, match="lost its connection") as caught:
        call_in_workers(1, workers.abort_after_saying, line)
    assert not caught.value.crashed
    assert cause([Exited(0, -6, nccl_abort=line), Exited(1, -9)], {}).rank == 1


def test_any_other_abort_is_a_crash():
    line = "Process group watchdog thread terminated with exception: CUDA error: an illegal memory access"
    with pytest.raises(WorkerLostError, match="SIGABRT") as caught:
        call_in_workers(1, workers.abort_after_saying, line)
    assert caught.value.crashed


@pytest.mark.parametrize(
    ("first_steps", "launches", "words"), [(0, 1, "error from NCCL"), (1, 3, "retries=2 is spent")]
)
def test_a_driver_retries_nccl_only_once_it_has_trained_and_gives_its_notice_once(
    first_steps, launches, words, text_of, dataset, tmp_path, monkeypatch, capsys
):
    message = f"Failed to initialize NCCL communicator: {text_of(CUDA_ERROR)}"
    jobs = []

    def run_failing_gang(launcher, job, *rest):
        jobs.append((0 if jobs else first_steps, message))
        return run_gang(launcher, Call(workers.step_and_raise, jobs[-1]), *rest)

    monkeypatch.setattr(attempts, "run_gang", run_failing_gang)
    monkeypatch.setattr(peer_access, "must_disable", lambda findings: True)
    with pytest.raises(WorkerError, match=words):
        train_locally(dataset, tmp_path / "run", 1, **{"recovery.retries": 2})
    assert len(jobs) == launches
    assert capsys.readouterr().err.count("--profile gpu-node-8") == 1
