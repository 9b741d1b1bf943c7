"""Jobs on a node that runs Spark's real shuffle service three times: open, with SASL, and with AES."""

import re
import sys

import pytest

from deploy.testcluster import shuffle_service
from deploy.testcluster.daemons import Cluster
from deploy.testcluster.ports import free_address
from sparkdl_sync.cluster.spark.installation import encode_properties
from tests.integration.yarn.jobs import submit_shuffling_job
from tests.support import ROOT, command, seen_by_shuffling_job, spark_home_of, user_environment

pytestmark = pytest.mark.cluster
AUTHENTICATED = {"spark.authenticate": "true"}
SERVICES = {"open": {}, "sasl": AUTHENTICATED, "aes": AUTHENTICATED | {"spark.network.crypto.enabled": "true"}}
PRIVATE = ["hung up", "turned away"]


@pytest.fixture(scope="module")
def ports():
    return {name: int(free_address().partition(":")[2]) for name in SERVICES}


@pytest.fixture(scope="module")
def node(ports, petastorm_python, tmp_path_factory):
    """A cluster of one node, because every node's service must have the same port."""
    cluster = Cluster(tmp_path_factory.mktemp("node"))
    services = {name: own | {"spark.shuffle.service.port": ports[name]} for name, own in SERVICES.items()}
    more = shuffle_service.yarn_settings(cluster.root / "services", spark_home_of(petastorm_python), services)
    try:
        cluster.start_hdfs({})
        cluster.start_resourcemanager(more)
        cluster.start_daemon("node1")
        cluster.wait("the node", lambda: cluster.ask_yarn("metrics")["clusterMetrics"]["activeNodes"] == 1)
        yield cluster
    finally:
        cluster.destroy()


@pytest.fixture
def site(node, ports, tmp_path):
    """Give a function from a service's name to the environment of a user whose site has that service."""

    def with_service(name, more=()):
        settings = {"enabled": "true", "name": name, "port": str(ports[name])}
        defaults = {f"spark.shuffle.service.{key}": value for key, value in settings.items()} | dict(more)
        usual = (node.root / "spark-conf" / "spark-defaults.conf").read_bytes()
        (tmp_path / "spark-defaults.conf").write_bytes(usual + encode_properties(defaults))
        return user_environment(**node.environment | {"SPARK_CONF_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)})

    return with_service


def used_a_service(node, seen):
    """Tell from the node's log whether an executor of the job has registered with a service."""
    return bool(re.search(rf"Registered executor .*{seen['settings']['spark.app.id']}", node.log("node1").read_text()))


@pytest.mark.parametrize(("service", "spark"), [("sasl", "4"), ("aes", "4"), ("aes", "3.5")])
def test_a_service_that_authenticates_serves_an_encrypted_job(service, spark, site, node, petastorm_python):
    home = spark_home_of(petastorm_python if spark == "3.5" else sys.executable)
    seen = submit_shuffling_job(home, site(service, AUTHENTICATED))
    assert (used_a_service(node, seen), seen["answers"]) == (True, PRIVATE)
    assert seen["settings"]["spark.network.crypto.enabled"] == "true"


def test_beside_a_service_that_does_not_a_job_with_dynamic_allocation_is_private(site, node):
    home = spark_home_of(sys.executable)
    variables = site("open", {"spark.dynamicAllocation.enabled": "true", "spark.dynamicAllocation.maxExecutors": "2"})
    words = ["--master", "yarn", "--conf", f"spark.yarn.jars=local:{home}/jars/*"]
    words += ["--conf", f"spark.pyspark.python={sys.executable}", ROOT / "tests" / "shuffling_job.py"]
    done = command(*words, program="spark-submit", env=variables)
    assert done.returncode == 0, done.stdout + done.stderr
    seen = seen_by_shuffling_job(done.stdout)
    assert (used_a_service(node, seen), seen["answers"]) == (False, PRIVATE)


def test_a_job_that_asks_for_that_service_and_a_ui_has_them_and_so_is_open(site, node):
    options = ["--conf", "spark.shuffle.service.enabled=true", "--conf", "spark.ui.enabled=true"]
    seen = submit_shuffling_job(spark_home_of(sys.executable), site("open"), *options)
    assert (used_a_service(node, seen), seen["answers"]) == (True, ["HTTP 302", "hung up", "served"])
