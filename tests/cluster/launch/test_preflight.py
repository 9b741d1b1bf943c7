"""What the tasks find on their hosts, and how it is judged."""

import dataclasses
import socket

import pytest

from deploy.local_launcher import LocalLauncher
from sparkdl_sync.cluster.launch import preflight
from sparkdl_sync.cluster.launch.control import Output
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.spark.job_errors import explain
from sparkdl_sync.engine.comm.network import listen, parse_ports
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import locate
from sparkdl_sync.worker.jobs import DoctorJob
from tests.cluster.launch import workers
from tests.cluster.launch.messages import findings
from tests.support import call_in_workers


@pytest.mark.parametrize(
    ("gang", "message"),
    [
        ([findings("a", ["0"]), findings("b", ["0"]), findings("b", ["1"])], None),
        ([findings("a", ["0"]), findings("a", ["0"])], "Workers 0 and 1 were given the same GPU"),
        ([findings("a", ["GPU-x"]), findings("alias-of-a", ["GPU-x"])], "the same GPU, GPU-x"),
        ([findings("a"), findings("b", versions={"torch": None})], "The Python on b has no torch"),
        (
            [findings("a", versions={"horovod": "0.28.1"}), findings("b", versions={"horovod": None})],
            "0.28.1 on a, none on b",
        ),
        ([findings("a", versions={"sparkdl-sync": "0.0.1"})], "on the driver"),
    ],
)
def test_each_fault_of_a_gang_is_named_once(gang, message):
    assert [message in problem for problem in preflight.problems(gang)] == ([True] if message else [])


def test_no_worker_starts_if_a_path_is_not_seen(tmp_path):
    messages = []
    paths = [locate(tmp_path / "absent")]
    with pytest.raises(UsageError, match=r"Executors cannot see .*absent\. It is a local path"):
        call_in_workers(2, workers.report, 0, messages.append, paths=paths)
    assert messages == []


def test_a_worker_that_cannot_use_its_gpu_does_not_train_on_cpus():
    launcher = LocalLauncher(1, "cpu")
    launcher._resources = [dataclasses.replace(launcher._resources[0], gpus=("GPU-absent",), cuda=True)]
    with pytest.raises(UsageError, match=r"was given GPU-absent, but torch .* cannot use it"):
        run_gang(launcher, DoctorJob("auto"), print)


def test_a_secret_that_a_worker_prints_does_not_reach_the_driver():
    messages = []
    (secret,) = call_in_workers(1, workers.print_secret, 0, messages.append)
    shown = [message.text for message in messages if isinstance(message, Output)]
    assert shown[0] == "the secret is [secret]"
    assert secret not in str(messages)


def test_the_first_free_port_of_a_range_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with listen("127.0.0.1", parse_ports(f"{port}-{port + 50}")) as listener:
            assert port < listener.getsockname()[1] <= port + 50
        with pytest.raises(UsageError, match=r"Widen spark\.sparkdl\.ports"):
            listen("127.0.0.1", parse_ports(str(port)))


@pytest.mark.parametrize(
    ("spark_says", "we_say"),
    [
        ("ModuleNotFoundError: No module named 'sparkdl_sync'", "has no module sparkdl_sync"),
        ('java.io.IOException: Cannot run program "python3": error=2', "no Python at python3"),
        ("[PYTHON_VERSION_MISMATCH] Python in worker has different version: 3.9 than that in driver: 3.11,", "3.9 and"),
    ],
)
def test_an_executors_wrong_python_is_named_with_the_fix(spark_says, we_say):
    error = explain(RuntimeError(f"org.apache.spark.SparkException: Job aborted: {spark_says}\n\tat Some.scala"))
    assert isinstance(error, UsageError)
    assert we_say in str(error)
    assert "sparkdl-sync submit" in str(error)
