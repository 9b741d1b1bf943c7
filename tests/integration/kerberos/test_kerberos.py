"""HDFS under a host name, with Kerberos, block tokens, encrypted transfer and an encryption zone, against MIT's KDC."""

import http.server
import json
import threading
import time

import pytest

from deploy.testcluster.daemons import Cluster
from deploy.testcluster.kms import kms
from deploy.testcluster.settings import write_xml
from sparkdl_sync.storage import credentials, hadoop_settings, kerberos
from tests.support import ENDLESS, ROOT, command, user_environment, weights_of, words_of

SHELL = "org.apache.hadoop.fs.FsShell"
HOME = "hdfs:///user/alice"
KEY_SERVER = "hadoop.security.key.provider.path"
WEEK = 7 * 24 * 3600


@pytest.fixture(scope="module")
def hdfs(realm):
    cluster = Cluster(realm.folder / "hdfs", "localhost", realm.variables)
    # The NameNode reads the zone's key from a file, where a real one would ask its key server.
    keys = f"jceks://file{realm.folder}/keys.jceks"
    try:
        cluster.run("org.apache.hadoop.crypto.key.KeyShell", "create", "zone", "-provider", keys)
        cluster.start_hdfs(realm.hadoop_settings() | {KEY_SERVER: keys})
        superuser = user_environment(**realm.log_in("hdfs/localhost"))
        cluster.run(SHELL, "-mkdir", "-p", "/user/alice/zone", env=superuser)
        cluster.run(SHELL, "-chown", "-R", "alice", "/user/alice", env=superuser)
        zone = ["-createZone", "-keyName", "zone", "-path", "/user/alice/zone"]
        cluster.run("org.apache.hadoop.hdfs.tools.CryptoAdmin", *zone, env=superuser)
        core_site = cluster.root / "conf" / "core-site.xml"
        write_xml(core_site, {k: v for k, v in hadoop_settings.read_file(core_site).items() if k != KEY_SERVER})
        yield cluster
    finally:
        cluster.destroy()


@pytest.fixture(scope="module")
def anonymous(realm, hdfs):
    return user_environment(**hdfs.environment, **realm.variables)


@pytest.fixture(scope="module")
def alice(realm, anonymous):
    return anonymous | realm.log_in("alice")


@pytest.fixture(scope="module")
def container(realm, hdfs, anonymous, alice):
    """The environment of a process that has a delegation token, and nothing else."""
    file = realm.folder / "token"
    hdfs.run("org.apache.hadoop.hdfs.tools.DelegationTokenFetcher", "--renewer", "hdfs", file, env=alice)
    return anonymous | {credentials.TOKEN_FILE_VARIABLE: str(file)}


@pytest.fixture(scope="module")
def data(dataset, alice):
    printed(f"from tests.support import *; copied(Path('{dataset}'), locate('{HOME}/data'))", alice)
    return f"{HOME}/data"


def printed(code, variables, cwd=ROOT):
    done = command("-c", code, program="python", env=variables, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def expiry_of(variables, cwd=ROOT):
    code = "import json; from sparkdl_sync.storage.credentials import expiry; print(json.dumps(expiry()))"
    return json.loads(printed(code, variables, cwd))


def test_a_ticket_writes_a_dataset_and_a_delegation_token_alone_trains_on_it(
    hdfs, data, alice, container, exact_settings, exact_run, tmp_path
):
    assert hdfs.setting("fs.defaultFS").startswith("hdfs://localhost:")
    where = ["--data", data, "--run", f"{HOME}/run", "--workers", 1, "device=cpu"]
    done = command("train", "small-images", *where, *words_of(exact_settings), env=container)
    assert done.returncode == 0, done.stderr
    assert "The HDFS delegation token expires at" in done.stderr
    hdfs.run(SHELL, "-get", "/user/alice/run", tmp_path / "run", env=alice)
    assert weights_of(tmp_path / "run") == weights_of(exact_run)


def test_a_keytab_logs_in_and_whoever_cannot_is_told_how(realm, data, anonymous):
    keytab = {kerberos.KEYTAB: str(realm.users_keytab), kerberos.PRINCIPAL: "alice"}
    assert command("inspect", data, env=anonymous | keytab).returncode == 0
    assert expiry_of(anonymous | keytab) is None
    for variables, advice in [
        (anonymous, "run kinit first"),
        (anonymous | keytab | {kerberos.PRINCIPAL: "bob"}, f"kinit -kt {realm.users_keytab} bob"),
        (
            anonymous | {credentials.TOKEN_FILE_VARIABLE: "absent"},
            "delegation token has expired, or is for another HDFS",
        ),
    ]:
        refused = command("inspect", data, env=variables)
        assert (refused.returncode, advice in refused.stderr) == (2, True), refused.stderr


def test_the_expiry_of_a_ticket_and_of_a_token_is_known(realm, anonymous, container, tmp_path):
    assert expiry_of(anonymous) is None
    ticket = anonymous | realm.log_in("alice", "2h")
    assert expiry_of(ticket) == [pytest.approx(time.time() + 7200, abs=60), "Kerberos ticket"]
    # By default a token can be renewed for a week, a day at a time. hdfs-native gives it up a minute early.
    fetched = (realm.folder / "token").stat().st_mtime
    assert expiry_of(container) == [pytest.approx(fetched + WEEK - 60, abs=20), "HDFS delegation token"]
    (tmp_path / "__spark_conf__").mkdir()
    (tmp_path / "__spark_conf__" / "__spark_conf__.properties").write_text("spark.kerberos.keytab=alice.keytab\n")
    assert expiry_of(container, tmp_path)[0] == pytest.approx(fetched + WEEK / 7, abs=20)


def test_a_run_stops_with_a_checkpoint_before_its_ticket_expires(realm, data, anonymous, alice):
    code = f"""
from tests.support import *
from deploy.testcluster.realm import Realm
os.environ.update(Realm(Path("{realm.folder}")).log_in("alice", "20s"))
try:
    train_locally("{data}", "{HOME}/long", 1, **{ENDLESS})
except Exception as error:
    print(error.exit_code, error)
"""
    said = printed(code, anonymous)
    status = json.loads(command("status", f"{HOME}/long", "--json", env=alice).stdout)
    assert status["state"] == "stopped"
    assert said.startswith(f"75 Stopped, with a checkpoint of step {status['step']:,}. The Kerberos ticket expires at")


def test_the_home_is_the_principals_whatever_the_user_is_called_here(alice):
    code = "from sparkdl_sync.cluster.yarn.spark_submit import home_folder; print(home_folder({}).path)"
    assert printed(code, alice) == "/user/alice/.sparkdl-sync"


class AsksForKerberos(http.server.BaseHTTPRequestHandler):
    """Answers as a secured key server does to a client that has not logged in."""

    def do_GET(self):
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Negotiate")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_POST = do_GET


def test_a_container_is_told_that_it_cannot_use_an_encryption_zone(container):
    with http.server.HTTPServer(("127.0.0.1", 0), AsksForKerberos) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        key_server = json.dumps({KEY_SERVER: f"kms://http@127.0.0.1:{server.server_port}/kms"})
        code = f"from sparkdl_sync.storage import locate; locate('{HOME}/zone/file').write(b'x')"
        done = command("-c", code, program="python", env=container | {hadoop_settings.JOB_VARIABLE: key_server})
        server.shutdown()
    assert "/user/alice/zone/file is in an encryption zone" in done.stderr
    assert "kinit" not in done.stderr


@pytest.mark.cluster
def test_hadoops_own_key_server_serves_a_ticket_and_a_keytab_but_not_a_token(realm, hdfs, anonymous, alice, container):
    keytab = anonymous | {kerberos.KEYTAB: str(realm.users_keytab), kerberos.PRINCIPAL: "alice"}
    file = f"from sparkdl_sync.storage import locate; file = locate('{HOME}/zone/secret')"
    with kms(realm, f"jceks://file{realm.folder}/keys.jceks") as address:
        served = {hadoop_settings.JOB_VARIABLE: json.dumps({KEY_SERVER: address})}
        printed(f"{file}; file.write(b'in the zone')", container | keytab | served)
        assert printed(f"{file}; print(file.read().decode())", alice | served) == "in the zone"
        assert hdfs.run(SHELL, f"-D{KEY_SERVER}={address}", "-cat", "zone/secret", env=alice) == "in the zone"
        refused = command("-c", f"{file}; file.read()", program="python", env=container | served)
    assert "/user/alice/zone/secret is in an encryption zone" in refused.stderr
