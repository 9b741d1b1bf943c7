"""Which Spark a driver gets where SPARK_HOME and pip's pyspark differ."""

from pathlib import Path

import pyspark
import pytest

from sparkdl_sync.cluster.spark import private
from sparkdl_sync.cluster.spark.installation import Release, home_for
from sparkdl_sync.cluster.spark.session import spark_context
from sparkdl_sync.errors import UsageError
from tests.cluster.spark.homes import empty_spark


@pytest.mark.parametrize("master", ["local[2]", "local-cluster[2,1,1024]"])
@pytest.mark.parametrize("version", ["2.4.8", "3.5.10", "4.0.1"])
def test_a_spark_on_this_machine_is_pips_own(master, version, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_HOME", str(empty_spark(tmp_path, version)))
    assert home_for(Release(4, 3, 0), master) == Path(pyspark.__file__).parent


def test_a_sites_other_maintenance_release_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_HOME", str(empty_spark(tmp_path, "3.5.1.7.3.1.0-197")))
    assert home_for(Release(3, 5, 10), "yarn") == home_for(Release(3, 5, 10), "local") == tmp_path


@pytest.mark.parametrize(
    ("version", "message"), [("3.5.1-amzn-0", "pip install pyspark==3.5.1`"), ("3.3.2", "Spark 3.3.2 is too old")]
)
def test_on_a_cluster_another_release_is_refused_by_name(version, message, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_HOME", str(empty_spark(tmp_path, version)))
    monkeypatch.setattr(private, "active_context", lambda: None)  # Another test's session may still be running.
    monkeypatch.setattr(private, "has_jvm", lambda: False)
    monkeypatch.setattr(private, "end_jvm", lambda: None)
    with pytest.raises(UsageError, match=message), spark_context("yarn"):
        pass


def test_an_old_sparks_own_spark_submit_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(pyspark, "__version__", "3.4.4")
    with pytest.raises(UsageError, match=r"Spark 3\.4\.4 is too old"), spark_context():
        pass
