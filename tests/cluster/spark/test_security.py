"""What is added to each kind of site's settings. The integration tests show that Spark then behaves so."""

import pytest

from deploy.testcluster.settings import write_xml
from sparkdl_sync.cluster.spark.installation import Release
from sparkdl_sync.cluster.spark.security import defaults

NO_UI = {"spark.ui.enabled": "false"}
AUTHENTICATED = {"spark.authenticate": "true"}
OPEN = {"spark.authenticate": "false"}
AES = {"spark.network.crypto.enabled": "true"}
OUR_AES = AES | {"spark.sparkdl.encryptedByDefault": "true"}
STRONGEST = {
    "spark.network.crypto.cipher": "AES/GCM/NoPadding",
    "spark.network.crypto.authEngineVersion": "2",
    "spark.network.crypto.saslFallback": "false",
}
ALL = NO_UI | AUTHENTICATED | OUR_AES | STRONGEST
SERVICE = {"spark.shuffle.service.enabled": "true"}
NO_SERVICE = {"spark.shuffle.service.enabled": "false"}
DYNAMIC = {"spark.dynamicAllocation.enabled": "true"}
TLS = {"spark.ssl.rpc.enabled": "true"}


@pytest.fixture(autouse=True)
def hadoop(tmp_path, monkeypatch):
    write_xml(tmp_path / "core-site.xml", {})
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))


def added(site, master="yarn", version="4.3.0", job=()):
    return defaults(site, {"spark.master": master, **dict(job)}, Release.parse(version))


@pytest.mark.parametrize("master", ["yarn", "local", "local[4]", "k8s://https://host"])
def test_where_spark_makes_a_secret_everything_is_on(master, capsys):
    assert added({}, master) == ALL
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        (OPEN, NO_UI),
        (OPEN | SERVICE | {"spark.ui.enabled": "true"}, {}),
        (AUTHENTICATED, NO_UI | OUR_AES | STRONGEST),
        (AUTHENTICATED | AES, NO_UI),
        (AES, NO_UI | AUTHENTICATED),
        ({"spark.network.crypto.enabled": "false"}, NO_UI | AUTHENTICATED),
        (AUTHENTICATED | {"spark.authenticate.enableSaslEncryption": "true"}, NO_UI),
        (TLS, NO_UI | AUTHENTICATED),
    ],
)
def test_a_sites_choice_stands_and_its_encryption_is_not_marked_as_ours(site, expected):
    assert added(site) == added({}, job=site) == expected


def test_spark_35_has_no_tls_so_a_site_that_asks_for_it_gets_aes():
    assert added(TLS, version="3.5.10") == ALL


@pytest.mark.parametrize(
    ("last_without", "first_with"), [("3.5.1", "3.5.9"), ("3.5.8", "3.5.10"), ("4.0.2", "4.0.4"), ("4.1.2", "4.1.3")]
)
def test_gcm_is_chosen_only_where_it_is_sound(last_without, first_with):
    assert added({}, version=first_with) == ALL
    assert ALL.keys() - added({}, version=last_without).keys() == {"spark.network.crypto.cipher"}


@pytest.mark.parametrize("site", [SERVICE, SERVICE | DYNAMIC])
def test_a_sites_shuffle_service_that_does_not_authenticate_is_left_out(site):
    assert added(site) == ALL | NO_SERVICE


@pytest.mark.parametrize(
    ("site", "job", "master", "fix"),
    [
        ({}, SERVICE, "yarn", "Leave out spark.shuffle.service.enabled"),
        (SERVICE | DYNAMIC | {"spark.dynamicAllocation.shuffleTracking.enabled": "false"}, {}, "yarn", "Tracking"),
        ({}, {}, "spark://host:7077", "has no secret"),
    ],
)
def test_a_job_that_needs_a_daemon_which_does_not_authenticate_runs_open_and_says_so(site, job, master, fix, capsys):
    assert added(site, master, job=job) == NO_UI | OPEN
    assert fix in capsys.readouterr().err


def test_the_cipher_is_that_of_the_daemons_which_authenticate(tmp_path):
    assert added(AUTHENTICATED | SERVICE) == added(AUTHENTICATED, "spark://host:7077") == NO_UI | OUR_AES
    of_service = {"spark.network.crypto.cipher": "AES/GCM/NoPadding", "spark.network.crypto.authEngineVersion": "2"}
    write_xml(tmp_path / "yarn-site.xml", of_service)
    assert added(AUTHENTICATED | SERVICE) == NO_UI | OUR_AES | of_service


@pytest.mark.parametrize(("site", "job"), [({}, {}), (SERVICE, {}), (SERVICE, SERVICE), (AUTHENTICATED | SERVICE, {})])
def test_a_driver_adds_nothing_to_what_submit_has_decided(site, job):
    assert added(site | job | added(site, job=job)) == {}


def test_each_local_cluster_has_a_new_secret_unless_the_site_has_one():
    master = "local-cluster[2,1,1024]"
    assert added({}, master)["spark.authenticate.secret"] != added({}, master)["spark.authenticate.secret"]
    assert "spark.authenticate.secret" not in added({"spark.authenticate.secret": "the site's"}, master)
