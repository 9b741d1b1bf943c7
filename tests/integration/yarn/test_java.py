"""The ways to run on nodes whose Java is too old for Spark 4. Every other test here uses the shipped Java."""

import json
import os

import pytest

from tests.integration.yarn.jobs import submit
from tests.support import command, spark_home_of, user_environment, weights_of, words_of

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("cluster", "archive")]


def test_without_the_shipped_java_the_failure_is_explained():
    done = submit("--deploy-mode", "cluster", "--conf", "spark.sparkdl.shipJava=false", "doctor")
    assert (done.returncode, "The nodes' Java is too old for this Spark" in done.stderr) == (2, True), done.stderr


def test_the_sites_spark_35_trains_on_the_nodes_own_java(
    home, hdfs_dataset, petastorm_python, exact_settings, exact_run
):
    spark_home = spark_home_of(petastorm_python)
    where = ["--data", hdfs_dataset, "--run", home / "site", "--workers", 2, "--json"]
    words = ["submit", "train", "small-images", *where, *words_of(exact_settings)]
    done = command(*words, env=user_environment(SPARK_HOME=os.fspath(spark_home)))
    assert done.returncode == 0, done.stderr
    assert "java-" not in done.stderr
    assert json.loads(done.stdout)["state"] == "succeeded"
    assert weights_of(home / "site") == weights_of(exact_run)
