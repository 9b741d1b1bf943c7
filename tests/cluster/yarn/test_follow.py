"""Following a job, with a shell script in the place of spark-submit."""

import tempfile

import pytest

from sparkdl_sync.cluster.yarn import follow, outcome
from sparkdl_sync.cluster.yarn.spark_submit import Program, SparkSubmit
from sparkdl_sync.errors import SparkdlError

REPORT = '{"driver": "a", "records": [{"number": 0, "stdout": "done"}], "exit_code": 7}'
# In cluster mode the report's path is a setting for YARN, and in client mode a variable.
FINISHES = f"""
for word; do case $word in spark.yarn.appMasterEnv.*) export "${{word#spark.yarn.appMasterEnv.}}";; esac; done
echo '{REPORT}' > "${outcome.VARIABLE}"
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_with(script, mode):
        program = tmp_path / "bin" / "spark-submit"
        program.parent.mkdir()
        program.write_text(f"#!/bin/sh\n{script}")
        program.chmod(0o755)
        settings = {"spark.master": "yarn", "spark.submit.deployMode": mode, "spark.sparkdl.home": str(tmp_path)}
        return follow.run(SparkSubmit(settings, Program("doctor.py", []), {}), {})

    monkeypatch.setattr("sparkdl_sync.cluster.yarn.spark_submit.spark_home", lambda: tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return run_with


@pytest.mark.parametrize("mode", ["client", "cluster"])
def test_the_drivers_output_and_exit_code_come_back(mode, run, capsys):
    assert run(FINISHES, mode) == 7
    assert capsys.readouterr().out == "done"


def test_a_job_that_ends_without_a_result_names_its_logs(run):
    with pytest.raises(SparkdlError, match="yarn logs -applicationId application_1_2"):
        run("echo 'Application report for application_1_2 (state: FAILED)'", "cluster")
