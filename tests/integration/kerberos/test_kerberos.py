"""HDFS with Kerberos, block tokens and encrypted transfer, against MIT's KDC."""

import subprocess

import pytest

from deploy.testcluster.daemons import Cluster
from deploy.testcluster.settings import free_address
from tests.support import ROOT, SYSTEM_PATH, command, require, user_environment, weights_of, words_of

REALM = "SPARKDL.TEST"
COPY = "from tests.support import *; copied(Path(sys.argv[1]), locate(sys.argv[2]))"


@pytest.fixture(scope="module")
def realm(tmp_path_factory):
    require("krb5kdc", "kadmin.local", "kdb5_util", "kinit")
    folder, address = tmp_path_factory.mktemp("realm"), free_address()
    (folder / "krb5.conf").write_text(
        f"[libdefaults]\ndefault_realm = {REALM}\nrdns = false\ndns_canonicalize_hostname = false\n"
        f"dns_lookup_kdc = false\nudp_preference_limit = 1\n[realms]\n{REALM} = {{\nkdc = {address}\n"
        f"kdc_listen = {address}\nkdc_tcp_listen = {address}\n"
        f"database_name = {folder}/principals\nkey_stash_file = {folder}/stash\n}}\n"
    )
    variables = dict.fromkeys(["KRB5_CONFIG", "KRB5_KDC_PROFILE"], str(folder / "krb5.conf")) | {"PATH": SYSTEM_PATH}

    def run(*line):
        subprocess.run(line, env=variables, check=True, capture_output=True)

    run("kdb5_util", "create", "-s", "-P", "for tests")
    for name in ("hdfs/localhost", "HTTP/localhost", "alice"):
        run("kadmin.local", "addprinc", "-randkey", name)
        run("kadmin.local", "ktadd", "-k", folder / "keytab", name)
    with subprocess.Popen(["krb5kdc", "-n"], env=variables) as kdc:
        try:
            yield folder
        finally:
            kdc.kill()


@pytest.fixture(scope="module")
def hdfs(realm):
    cluster = Cluster(realm / "hdfs", [f"-Djava.security.krb5.conf={realm}/krb5.conf"])
    settings = {
        "hadoop.security.authentication": "kerberos",
        "hadoop.rpc.protection": "privacy",
        "dfs.block.access.token.enable": "true",
        "dfs.data.transfer.protection": "privacy",
        "dfs.web.authentication.kerberos.principal": f"HTTP/localhost@{REALM}",
        "ignore.secure.ports.for.testing": "true",
    }
    for daemon in ("namenode", "datanode"):
        settings[f"dfs.{daemon}.kerberos.principal"] = f"hdfs/localhost@{REALM}"
        settings[f"dfs.{daemon}.keytab.file"] = realm / "keytab"
    try:
        cluster.start_hdfs(settings)
        superuser = logged_in(realm, cluster, "hdfs/localhost")
        cluster.run("org.apache.hadoop.fs.FsShell", "-mkdir", "/alice", env=superuser)
        cluster.run("org.apache.hadoop.fs.FsShell", "-chown", "alice", "/alice", env=superuser)
        yield cluster
    finally:
        cluster.destroy()


def anonymous(realm, cluster):
    files = {"KRB5_CONFIG": "krb5.conf", "KRB5CCNAME": "no-ticket"}
    return user_environment(**cluster.environment, **{name: str(realm / file) for name, file in files.items()})


def logged_in(realm, cluster, name):
    variables = anonymous(realm, cluster) | {"KRB5CCNAME": str(realm / f"ticket-{name.partition('/')[0]}")}
    subprocess.run(["kinit", "-kt", realm / "keytab", name], env=variables, check=True)
    return variables


def test_a_ticket_writes_a_dataset_and_a_delegation_token_alone_trains_on_it(
    realm, hdfs, dataset, exact_settings, exact_run, tmp_path
):
    user = logged_in(realm, hdfs, "alice")
    done = command("-c", COPY, dataset, "hdfs:///alice/data", program="python", env=user, cwd=ROOT)
    assert done.returncode == 0, done.stderr

    refused = command("inspect", "hdfs:///alice/data", env=anonymous(realm, hdfs))
    assert refused.returncode == 2, refused.stderr
    assert "run kinit" in refused.stderr

    hdfs.run("org.apache.hadoop.hdfs.tools.DelegationTokenFetcher", "--renewer", "hdfs", tmp_path / "token", env=user)
    container = anonymous(realm, hdfs) | {"HADOOP_TOKEN_FILE_LOCATION": str(tmp_path / "token")}
    where = ["--data", "hdfs:///alice/data", "--run", "hdfs:///alice/run", "--workers", 1, "device=cpu"]
    done = command("train", "small-images", *where, *words_of(exact_settings), env=container)
    assert done.returncode == 0, done.stderr
    hdfs.run("org.apache.hadoop.fs.FsShell", "-get", "/alice/run", tmp_path / "run", env=user)
    assert weights_of(tmp_path / "run") == weights_of(exact_run)
