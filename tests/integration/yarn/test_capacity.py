"""Jobs are checked against a real ResourceManager before they are submitted."""

import shlex

import pytest

from deploy.testcluster import settings
from deploy.testcluster.daemons import Cluster
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.cluster.spark import preflight
from sparkdl_sync.errors import UsageError
from tests.integration.yarn.jobs import applications, submit

DYNAMIC = "spark.dynamicAllocation"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("doctor --workers 5", "the whole cluster has room for 4. Use --workers 4"),
        ("--queue training doctor --workers 3", "the queue training allows a user 2 GPUs"),
        ("--queue trainig doctor", "Did you mean training?"),
        ("--gpus-per-worker 3 doctor", "the largest node has 2 GPUs"),
        ("--memory-per-worker 200m doctor", "Use --memory-per-worker 1g"),
        (f"--conf {DYNAMIC}.enabled=true --conf {DYNAMIC}.maxExecutors=1 doctor", "maxExecutors allows 1 slot"),
        ("--conf spark.hadoop.yarn.resource-types= doctor", "Spark would drop the request for GPUs"),
        ("--conf spark.sparkdl.ports=high doctor", "such as 41000-41099"),
    ],
)
def test_a_job_that_could_never_run_is_refused_before_it_is_submitted(cluster, line, message):
    before = len(applications(cluster))
    done = submit(*shlex.split(line))
    assert (done.returncode, len(applications(cluster))) == (2, before)
    assert message in done.stderr


@pytest.fixture
def unlike_ours(tmp_path, monkeypatch):
    """A ResourceManager with Hadoop's default calculator and container limit, and queues that make others."""
    scheduler = {
        "resource-calculator": "org.apache.hadoop.yarn.util.resource.DefaultResourceCalculator",
        "root.queues": "default,training,teams,users",
        "root.teams.capacity": 0,
        "root.teams.auto-queue-creation-v2.enabled": "true",
        "root.users.capacity": 0,
        "root.users.auto-create-child-queue.enabled": "true",
    }
    more = {f"yarn.scheduler.capacity.{name}": value for name, value in scheduler.items()}
    cluster = Cluster(tmp_path)
    monkeypatch.setenv("HADOOP_CONF_DIR", cluster.environment["HADOOP_CONF_DIR"])
    try:
        (tmp_path / "logs").mkdir()
        settings.write_hdfs(tmp_path, {})
        cluster.start_resourcemanager(more | {"yarn.resource-types": "", "yarn.scheduler.maximum-allocation-mb": 8192})
        yield cluster
    finally:
        cluster.destroy()


def check(executors=1, cores=1, overhead="1g", queue="default", **more):
    job = {"instances": executors, "cores": cores, "memory": "1g", "memoryOverhead": overhead}
    known = {f"spark.executor.{name}": str(value) for name, value in job.items()}
    known |= {"spark.master": "yarn", "spark.task.cpus": str(cores), "spark.yarn.queue": queue} | more
    preflight.check(known, Request(executors, executors, "cpu"))


@pytest.mark.cluster
def test_a_job_that_could_run_on_another_kind_of_cluster_is_let_through(unlike_ours, capsys):
    def await_nodes(active, shut_down=0):
        def have_come():
            metrics = unlike_ours.ask_yarn("metrics")["clusterMetrics"]
            return (metrics["activeNodes"], metrics["shutdownNodes"]) == (active, shut_down)

        unlike_ours.wait("the nodes", have_come)

    await_nodes(0)
    check()
    assert "no running NodeManager. The job is submitted all the same" in capsys.readouterr().err

    for node in settings.NODES:
        unlike_ours.start_daemon(node)
    await_nodes(2)
    check(executors=8, cores=32)
    for queue in ("root.teams.vision", "users.alice", "alice"):
        check(queue=queue)
    with pytest.raises(UsageError, match=r"no queue 'root\.training\.alice'"):
        check(queue="root.training.alice")
    with pytest.raises(UsageError, match="maximum-allocation-mb is 8192"):
        check(overhead="9g")
    with pytest.raises(UsageError, match=r"room for 32\..*spark\.sparkdl\.checkCapacity=false"):
        check(executors=33)
    check(executors=33, **{"spark.sparkdl.checkCapacity": "false"})

    unlike_ours.process("node2").terminate()  # It then signs off, as one does that an autoscaler takes away.
    (unlike_ours.root / "node2.pid").unlink()
    await_nodes(1, shut_down=1)
    check(executors=33)
    assert "room for 16. Use --workers 16 or fewer. The job is submitted all the same" in capsys.readouterr().err
