import ast
import shutil
import subprocess
from pathlib import Path

import pytest

from deploy.testcluster.ports import free_address
from tests.support import (
    BIN,
    ROOT,
    answers,
    has_ended,
    run_with,
    shared_data,
    status_of,
    user_environment,
    wait_until,
    words_of,
)

HERE = Path(__file__).parent


def test_the_examples_run_in_a_real_kernel_and_an_interrupted_cell_leaves_it_working(notebook_python, tmp_path):
    for folder in sorted(shared_data("flowers").glob("val/*"))[:2]:
        (tmp_path / "photos" / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[:16]:
            shutil.copy(file, tmp_path / "photos" / folder.name)
    books = [ROOT / "examples" / f"{name}.ipynb" for name in ("own-images", "tabular-pipeline")]
    variables = {"PATH": f"{notebook_python.parent}:/usr/bin:/bin:{Path(shutil.which('java')).parent}"}
    cells = run_with(notebook_python, HERE / "execute.py", *books, cwd=tmp_path, **variables)
    _, (live, shown), (scored,), (loaded,), _, (_, measured), _, _, (accuracy,), interrupted, (after,) = cells
    assert '<progress value="100" max="100"' in live["text/html"]
    assert all("<polyline" in output["text/html"] for output in (live, shown))
    assert "succeeded" in shown["text/html"]
    assert "daisy" in scored["text/html"].replace("/daisy/", "") or "dandelion" in scored["text/html"].replace(
        "/dandelion/", ""
    )
    assert loaded["text/plain"] == "<All keys matched successfully>"
    assert ast.literal_eval(measured["text/plain"])["val_f1"] > 0.93
    assert float(accuracy["text/plain"]) > 0.93
    assert (interrupted[-1], after["text/plain"]) == ("KeyboardInterrupt", "('stopped', [7, 7], 3)")
    assert all(has_ended(worker["pid"]) for worker in status_of(tmp_path / "endless")["workers"])


@pytest.fixture
def connect_server(notebook_python):
    address = free_address()
    settings = {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": address.split(":")[1],
    }
    line = [
        BIN / "spark-submit",
        "--master",
        "local[2]",
        "--class",
        "org.apache.spark.sql.connect.service.SparkConnectServer",
    ]
    line += [word for setting in words_of(settings | {"spark.ui.enabled": "false"}) for word in ("--conf", setting)]
    variables = user_environment(PYSPARK_PYTHON=str(notebook_python))
    with subprocess.Popen([*line, "spark-internal"], env=variables, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: answers(address), 60)
            yield address
        finally:
            server.kill()


def test_preparing_training_and_scoring_work_through_a_spark_connect_server(
    notebook_python, connect_server, source, exact_run, tmp_path
):
    seen = run_with(notebook_python, HERE / "through_connect.py", connect_server, source, exact_run.path, tmp_path)
    assert seen["session"] == "pyspark.sql.connect.session"
    assert seen["rows"] == {"train": 211, "val": 53}
    assert seen["right"] == round(53 * exact_run.metrics["val_top1"])
    assert seen["workers"] == 2
    assert seen["worst error"] < 0.05
    assert seen["table right"] > 980
    assert "the server has 2 slots" in seen["too many"]
