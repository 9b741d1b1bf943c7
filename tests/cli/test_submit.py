"""What `submit` asks of YARN for each command, as its dry run shows."""

import shlex

import pytest

from sparkdl_sync.cli.commands import submittable
from sparkdl_sync.driver import submission
from sparkdl_sync.resources import shipped
from tests.cluster.spark.homes import empty_spark

GPUS = "spark.executor.resource.gpu.amount"
TRAIN = "train small-images --data data --run new"


@pytest.fixture
def dry_run(cli, photos, dataset, exact_run, tmp_path, monkeypatch):
    """Give a function from a line to its Spark settings and the job's own words."""
    for name, target in {"photos": photos, "data": dataset, "run": exact_run.path}.items():
        (tmp_path / name).symlink_to(target)
    for name in ("core-site.xml", "yarn-site.xml"):
        (tmp_path / name).write_text("<configuration/>")
    (tmp_path / "env.tar").touch()
    (tmp_path / "mine.py").touch()
    (tmp_path / "mine.yaml").write_text("base: small-images\n")
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    monkeypatch.setattr(submission, "java", lambda: None)

    def run(line):
        code, said = cli("submit", "--dry-run", "--archive", "env.tar", "--conf", "spark.yarn.jars=x", *line.split())
        assert code == 0, said
        words = shlex.split(said.replace("\\\n", ""))
        job = next(index for index, word in enumerate(words) if word.startswith(str(shipped("jobs"))))
        return dict(word.split("=", 1) for word in words[:job] if "=" in word), words[job + 1 :]

    return run


@pytest.mark.parametrize(
    ("line", "workers", "has_gpus"),
    [
        ("--gpus-per-worker 1 prepare photos new", 8, False),
        ("predict run photos new.csv", 8, False),
        ("--gpus-per-worker 1 --workers 3 predict run photos new.csv", 3, True),
        (TRAIN, 2, True),
        (f"--workers 3 {TRAIN}", 3, True),
        (f"--workers 3 --workers-per-executor 1 {TRAIN} --workers 4 device=cpu", 4, False),
        ("evaluate run --data data", 2, True),
        ("plan small-images --data data", 2, True),
        ("--workers 2 sweep small-images --data data --out new --vary epochs=1,2,3,4 --parallel 3", 6, True),
        ("--gpus-per-worker 0 doctor", 2, False),
        ("mine.py", 2, True),
    ],
)
def test_each_command_gets_its_workers_and_gpus(line, workers, has_gpus, dry_run):
    settings, _ = dry_run(line)
    tasks = int(settings["spark.executor.cores"]) // int(settings["spark.task.cpus"])
    assert (int(settings["spark.executor.instances"]) * tasks, GPUS in settings) == (workers, has_gpus)


def test_a_driver_on_the_cluster_gets_absolute_paths_its_recipe_and_the_number_of_workers(dry_run, tmp_path):
    settings, words = dry_run("--deploy-mode cluster train mine.yaml --json --data data --run new epochs=2")
    places = ["--data", f"{tmp_path}/data", "--run", f"{tmp_path}/new"]
    assert words == ["--json", "./mine.yaml", "epochs=2", *places, "--workers", "2"]
    assert (tmp_path / "mine.yaml").as_uri() in settings["spark.yarn.dist.files"].split(",")


@pytest.mark.parametrize(
    ("line", "message"),
    [("", "Say what to submit"), ("status run", "cannot be submitted"), ("doctor --master x", "Leave --master out")],
)
def test_what_cannot_be_submitted_is_refused(line, message, cli):
    code, said = cli("submit", *line.split())
    assert (code, message in said) == (2, True)


def test_a_keytab_goes_with_its_principal_and_every_container_is_told_of_it(dry_run, cli, tmp_path):
    (tmp_path / "me.keytab").touch()
    settings, _ = dry_run("--keytab me.keytab --principal me doctor")
    assert settings["spark.kerberos.principal"] == settings["spark.executorEnv.SPARKDL_SYNC_PRINCIPAL"] == "me"
    for line, message in [("--keytab me.keytab", "needs its principal"), ("--keytab x --principal me", "be read")]:
        code, said = cli("submit", *line.split(), "doctor")
        assert (code, message in said) == (2, True)


@pytest.mark.parametrize("mode", ["client", "cluster"])
def test_a_job_is_authenticated_and_encrypted_and_has_no_ui(mode, dry_run):
    settings, _ = dry_run(f"--deploy-mode {mode} doctor")
    assert settings.items() >= {
        ("spark.authenticate", "true"),
        ("spark.network.crypto.enabled", "true"),
        ("spark.network.crypto.cipher", "AES/GCM/NoPadding"),
        ("spark.network.crypto.authEngineVersion", "2"),
        ("spark.sparkdl.encryptedByDefault", "true"),
        ("spark.ui.enabled", "false"),
    }


def test_the_sites_the_profiles_and_the_users_security_settings_win_and_no_secret_shows(dry_run, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    (tmp_path / "spark-defaults.conf").write_text("spark.ui.enabled true\nspark.authenticate.secret hush\n")
    (tmp_path / "mine.conf").write_text("spark.network.crypto.cipher AES/CTR/NoPadding\n")
    options = "--conf spark.network.crypto.authEngineVersion=1 --conf spark.authenticate.secret=hush"
    settings, _ = dry_run(f"--profile mine.conf --gpus-per-worker 0 {options} doctor")
    assert "spark.ui.enabled" not in settings
    assert settings["spark.network.crypto.cipher"] == "AES/CTR/NoPadding"
    assert settings["spark.network.crypto.authEngineVersion"] == "1"
    assert "hush" not in str(settings)


def test_the_spark_at_spark_home_decides_the_cipher_and_one_before_35_is_refused(dry_run, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_HOME", str(empty_spark(tmp_path / "older", "3.5.1-amzn-0")))
    settings, _ = dry_run("doctor")
    assert (settings["spark.network.crypto.enabled"], "spark.network.crypto.cipher" in settings) == ("true", False)
    monkeypatch.setenv("SPARK_HOME", str(empty_spark(tmp_path / "too-old", "3.4.4")))
    code, said = cli("submit", "doctor")
    assert (code, "Spark 3.4.4 is too old" in said) == (2, True)


def test_every_command_that_can_be_submitted_has_a_job():
    names = set(submittable())
    assert {file.stem for file in shipped("jobs").glob("*.py")} == names | {"script"}


def test_a_table_of_the_catalog_stays_a_name(dry_run):
    _, words = dry_run("train tabular --data sales.orders --val-data sales.returns --run new")
    assert {"sales.orders", "sales.returns"} <= {word.rpartition("=")[2] for word in words}
