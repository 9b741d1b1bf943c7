"""Jobs on real YARN, from a packed environment. Each application takes half a minute, so each shows several things."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import sparkdl_sync as sds
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.storage import locate
from tests.integration.yarn.jobs import (
    application_in,
    applications,
    assert_running_job_is_private,
    final_status,
    submit,
    submitted,
)
from tests.support import (
    ROOT,
    copied,
    shared_data,
    spark_home_of,
    status_of,
    stored_rows,
    train_locally,
    user_environment,
    wait_until,
    weights_of,
    words_of,
    write_dataset,
)
from tests.tables import write_frame

pytestmark = pytest.mark.usefixtures("cluster")

SCRIPT = """
import json, os, sys
import sparkdl_sync as sds
import mine

def look():
    import horovod.torch as hvd, torch
    mapped = {line.split()[-1] for line in open("/proc/self/maps") if "/" in line}
    total = hvd.allreduce(torch.tensor(mine.NUMBER), op=hvd.Sum).item()
    return total, os.environ["CONTAINER_ID"], [sys.executable, *sys.path, *os.environ["PATH"].split(":"), *mapped]

print(json.dumps(sds.run(look, workers=2)))
import psutil, pyspark
assert pyspark.SparkContext.getOrCreate().getConf().get("spark.my.password") == "a b=c:d"
assert "a b=c:d" not in str(psutil.Process().parent().cmdline())
import spark_ports
spark_ports.assert_private(psutil.Process().parent())
sys.exit(7)
"""


def test_prepare_and_train_in_cluster_mode_from_hdfs_to_hdfs_equal_a_local_run(
    cluster, home, source, archive, tmp_path
):
    data, run, settings = home / "prepared", home / "run", {"exact": True, "epochs": 2, "micro_batch": 8}
    prepared = submit("--deploy-mode", "cluster", "--workers", 4, "prepare", copied(source, home / "source"), data)
    assert prepared.returncode == 0, prepared.stderr
    assert f"{locate(archive).name} is already in" in prepared.stderr
    (tmp_path / "my recipe.yaml").write_text("base: small-images\nbatch_size: 40\n")
    where = ["--data", data, "--run", run, "--workers", 2, "--json"]
    options = ["--deploy-mode", "cluster", "--queue", "training", "--gpus-per-worker", 1]
    with submitted(*options, "train", tmp_path / "my recipe.yaml", *where, *words_of(settings)) as job:
        wait_until(lambda: job.poll() is not None or gpus_allocated(cluster) == 2, 300)
        assert job.poll() is None, job.communicate()
        assert_running_job_is_private(cluster)
        output, messages = job.communicate()
    assert (job.returncode, final_status(cluster, messages)) == (0, "SUCCEEDED"), messages
    assert "Packing" not in messages
    assert "Epoch 2/2" in messages
    status = json.loads(output)
    assert (status, status["backend"]) == (status_of(run), "horovod")
    assert len({worker["gpu"] for worker in status["workers"]} - {None}) == 2
    owners = cluster.run("org.apache.hadoop.fs.FsShell", "-ls", "-R", data, run)
    assert {line.split()[2] for line in owners.splitlines()} == {"alice"}

    local = write_dataset(source, tmp_path / "data")
    assert read_manifest(locate(local)) == read_manifest(data)
    assert weights_of(run) == weights_of(train_locally(local, tmp_path / "run", 1, batch_size=40, **settings))


def auc_of_boosted_trees(folder):
    """On the loans that we hold out. Those are so few that the AUC of any model moves by 0.02 with the split."""
    dataset = write_frame(folder, shared_data("tables") / "credit.csv", "tabular", label="Status", val_data=None)
    rows = pd.concat({split: pd.DataFrame(stored_rows(dataset, split)) for split in ("train", "val")})
    features = pd.get_dummies(rows.drop(columns="label"))
    trees = HistGradientBoostingClassifier(random_state=0).fit(features.loc["train"], rows.label["train"])
    return roc_auc_score(rows.label["val"], trees.predict_proba(features.loc["val"])[:, 1])


def test_tabular_trains_in_cluster_mode_from_a_csv_file_on_hdfs(cluster, home, archive, tmp_path):
    (home / "loans.csv").write((shared_data("tables") / "credit.csv").read_bytes())
    run, settings = home / "loans", {"exact": True, "epochs": 2, "data.label_column": "Status"}
    where = ["--data", home / "loans.csv", "--run", run, "--workers", 2]
    done = submit("--deploy-mode", "cluster", "train", "tabular", *where, *words_of(settings))
    assert (done.returncode, final_status(cluster, done.stderr)) == (0, "SUCCEEDED"), done.stderr
    assert status_of(run)["metrics"]["val_auc"] > auc_of_boosted_trees(tmp_path / "peer") - 0.01
    (dataset,) = (run / ".data").list()
    assert weights_of(run) == weights_of(
        train_locally(run / ".data" / dataset.name, tmp_path / "local", 1, "tabular", **settings)
    )


def gpus_allocated(cluster):
    used = cluster.ask_yarn("metrics")["clusterMetrics"]["totalUsedResourcesAcrossPartition"]
    return next(r["value"] for r in used["resourceInformations"]["resourceInformation"] if r["name"] == "yarn.io/gpu")


def test_a_script_in_client_mode_has_two_workers_in_one_executor_and_nothing_of_this_machines_python(archive, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "mine.py").write_text("NUMBER = 21")
    options = ["--workers-per-executor", 2, "--py-files", tmp_path / "mine.py", "--conf", "spark.my.password=a b=c:d"]
    done = submit(*options, "--py-files", ROOT / "tests" / "spark_ports.py", tmp_path / "script.py")
    assert done.returncode == 7, done.stderr
    totals, containers, paths = zip(*json.loads(done.stdout), strict=True)
    assert (totals, len(set(containers))) == ((42, 42), 1)
    ours = (f"{ROOT}/", f"{sys.prefix}/", f"{sys.base_prefix}/bin/python", f"{sys.base_prefix}/lib/python")
    assert [path for path in paths[0] if path.startswith(ours)] == []


def test_plain_spark_submit_of_spark_35_trains_alike(
    cluster, home, archive, hdfs_dataset, petastorm_python, exact_settings, exact_run
):
    """The command is the one that the user's page gives."""
    page = (ROOT / "docs" / "cluster.md").read_text()
    line = page[page.index("spark-submit --master yarn") : page.index(" jobs/train.py")].replace("\\\n", "")
    spark_home = spark_home_of(petastorm_python)
    assert list(spark_home.glob("jars/spark-core_*-3.5.*.jar"))
    words = [spark_home / "bin" / "spark-submit", *shlex.split(line.replace("$ARCHIVE", archive))[1:]]
    words += ["--conf", f"spark.yarn.jars=local:{spark_home}/jars/*", "jobs/train.py", "small-images"]
    words += ["--data", hdfs_dataset, "--run", home / "run-3.5", *words_of(exact_settings)]
    variables = user_environment(SPARK_HOME=os.fspath(spark_home))
    with ThreadPoolExecutor(1) as pool:
        line = list(map(str, words))
        job = pool.submit(subprocess.run, line, env=variables, cwd=ROOT, capture_output=True, text=True)
        wait_until(lambda: job.done() or gpus_allocated(cluster) == 2, 600)
        assert not job.done(), job.result().stderr[-5000:]
        assert_running_job_is_private(cluster)
    done = job.result()
    assert (done.returncode, final_status(cluster, done.stderr)) == (0, "SUCCEEDED"), done.stderr[-5000:]
    assert weights_of(home / "run-3.5") == weights_of(exact_run)
    assert len({worker["gpu"] for worker in sds.load(str(home / "run-3.5")).status["workers"]}) == 2


def test_two_workers_on_one_gpu_stop_the_job_and_yarn_records_the_failure(cluster, home, hdfs_dataset, archive):
    # Of three executors on two nodes, two share a node.
    options = ["--deploy-mode", "cluster", "--conf", "spark.executorEnv.STAND_IN_ISOLATION=off"]
    done = submit(
        *options, "train", "small-images", "--data", hdfs_dataset, "--run", home / "shared-gpu", "--workers", 3
    )
    assert (done.returncode, final_status(cluster, done.stderr)) == (2, "FAILED"), done.stderr
    assert done.stderr.count("were given the same GPU") == 1
    assert len(cluster.ask_yarn(f"apps/{application_in(done.stderr)}/appattempts")["appAttempts"]["appAttempt"]) == 1
    assert "yarn.nodemanager.resource-plugins" in done.stderr
    assert not (home / "shared-gpu").exists()


def test_a_dry_run_prints_the_command_without_secrets_and_submits_nothing(cluster, archive, tmp_path):
    (tmp_path / "site.conf").write_text("spark.hadoop.fs.s3a.secret.key hunter2\n")
    before = len(applications(cluster))
    options = ["--profile", tmp_path / "site.conf", "--gpus-per-worker", 1, "--queue", "training"]
    done = submit("--dry-run", *options, "doctor", "--workers", 8)
    assert {
        "spark.yarn.queue=training",
        "spark.executor.instances=8",
        "spark.executor.resource.gpu.amount=1",
        "spark.dynamicAllocation.enabled=false",
        "--properties-file",
    } <= set(shlex.split(done.stdout))
    archives = rf"spark\.yarn\.dist\.archives=hdfs://\S+#java-runtime,{re.escape(archive)}#environment"
    assert re.search(archives, done.stdout)
    assert "hunter2" not in done.stdout + done.stderr
    assert len(applications(cluster)) == before
