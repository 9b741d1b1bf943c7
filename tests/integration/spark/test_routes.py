"""A table means the same by every route, in a session that is not on UTC."""

import contextlib
import csv
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql.types import StructType

import sparkdl_sync as sds
from sparkdl_sync.cli import main
from sparkdl_sync.cluster.spark.executors import Executors
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.driver import given_tables
from sparkdl_sync.driver.table_copies import GivenData, copy_table
from sparkdl_sync.sources import csv_reader
from sparkdl_sync.storage import locate
from tests import routes
from tests.images import encoded, pixels
from tests.support import manifest_of
from tests.tables import write_frame

pytestmark = pytest.mark.usefixtures("quick_gangs")
FILES = ["CSV", "large CSV", "Parquet", "ORC", "JSON"]


@pytest.fixture(scope="module", autouse=True)
def in_los_angeles(spark):
    spark.conf.set("spark.sql.session.timeZone", "America/Los_Angeles")
    yield
    spark.conf.unset("spark.sql.session.timeZone")


@pytest.fixture(scope="module")
def table():
    return routes.made_table(7)


@pytest.fixture
def run(table, tmp_path_factory):
    return routes.trained(routes.as_pandas(table), tmp_path_factory.getbasetemp() / "run of every route")


@pytest.fixture
def data(request, table, spark, tmp_path, monkeypatch):
    files = routes.csv_files(table, tmp_path) | routes.typed_files(table, tmp_path)
    if request.param == "large CSV":
        monkeypatch.setattr(given_tables, "MAX_LOCAL_BYTES", 1000)
        monkeypatch.setattr(csv_reader, "PIECE_BYTES", 16_000)
        return files["CSV"]
    if request.param == "strings":
        return spark.createDataFrame(pa.table(routes.as_strings(table))).repartition(2)
    if request.param == "catalog":
        spark.createDataFrame(table).coalesce(1).createOrReplaceTempView("patients")
        return "patients"
    return files.get(request.param) or spark.createDataFrame(table).coalesce(2)


def copied(data, folder, recipe="tabular", **given):
    with contextlib.ExitStack() as stack:
        executors = Executors(stack, None, [])
        return (
            folder / copy_table(resolve(recipe, {}), GivenData(data, **given), locate(folder), lambda: executors).name
        )


def rows_and_statistics(dataset):
    manifest = manifest_of(dataset)
    features = [(each["kind"], each.get("size"), each.get("quantiles")) for each in manifest["schema"]["features"]]
    digests = [[file["rows_digest"] for file in split["files"]] for split in manifest["splits"].values()]
    return manifest["fingerprint"], features, manifest["schema"]["label"].get("means"), digests


@pytest.mark.parametrize("data", [*FILES[1:], "strings", "catalog"], indirect=True)
def test_spark_writes_the_dataset_that_the_driver_does(data, table, tmp_path):
    here = write_frame(tmp_path / "here", routes.as_pandas(table), "tabular", label="y", val_data=None)
    assert rows_and_statistics(copied(data, tmp_path / "spark", label="y")) == rows_and_statistics(here)


@pytest.mark.parametrize("data", ["types", "strings"], indirect=True)
def test_a_dataframe_is_scored_alike_and_keeps_its_cells(data, table, run):
    expected = run.transform(routes.as_pandas(table)).prediction
    scored = run.transform(data).orderBy("id").collect()
    np.testing.assert_allclose([row.prediction for row in scored], expected, rtol=1e-6)
    assert [row[:-2] for row in scored] == list(map(tuple, data.orderBy("id").collect()))


@pytest.mark.parametrize("data", FILES, indirect=True)
def test_a_file_is_scored_alike_and_keeps_its_cells(data, table, run, tmp_path, capsys):
    expected = run.transform(routes.as_pandas(table)).prediction
    assert main(["predict", run.path, str(data), str(tmp_path / "out.csv"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["values"]["missing"]["kg"] == table["kg"].null_count
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    np.testing.assert_allclose([float(row["prediction"]) for row in rows], expected, rtol=1e-6)
    given = routes.as_strings(table, routes.plainly if data.suffix == ".csv" else lambda _, cell: str(cell))
    assert {name: [row[name] or None for row in rows] for name in given} == given


def test_a_large_csv_is_read_by_several_tasks(table, spark, tmp_path, monkeypatch):
    monkeypatch.setattr(given_tables, "MAX_LOCAL_BYTES", 1000)
    monkeypatch.setattr(csv_reader, "PIECE_BYTES", 16_000)
    with contextlib.ExitStack() as stack:
        opened = given_tables.open_table(
            routes.csv_files(table, tmp_path)["CSV"], ["y"], lambda: Executors(stack, None, [])
        )
        rows = opened.partitions.results(lambda batches: sum(map(len, batches)))
    assert (sum(rows), len(rows) > 2, all(rows)) == (len(table), True, True)


def test_a_csv_of_predictions_keeps_structs_and_bytes(table, run, tmp_path):
    first = table.slice(0, 2).append_column("extra", [[{"a": 1}, None]]).append_column("raw", [[b"\0\xff", None]])
    pq.write_table(first, tmp_path / "rows.parquet")
    assert main(["predict", run.path, str(tmp_path / "rows.parquet"), str(tmp_path / "out.csv")]) == 0
    out = pd.read_csv(tmp_path / "out.csv", keep_default_na=False)
    assert (out.extra.tolist(), out.raw.tolist()) == (['{"a": 1}', ""], ["AP8=", ""])


def test_arrays_lists_vectors_and_images_give_one_dataset_from_spark_and_from_pandas(spark, tmp_path):
    rows = [
        ([routes.BIG + n % 3, None][: n % 3], [[n, 1.5]] * (n % 4), [0.0, n], encoded(pixels(n)), ["a", "B"][: n % 3])
        for n in range(40)
    ]
    for number, row in enumerate(rows):
        (tmp_path / f"{number}.png").write_bytes(row[3])
    columns = StructType.fromDDL("ids array<long>, steps array<array<double>>").add("vector", VectorUDT())
    of_spark = [
        (ids, [list(map(float, step)) for step in steps], Vectors.dense(vector), str(tmp_path / f"{number}.png"), tags)
        for number, (ids, steps, vector, _, tags) in enumerate(rows)
    ]
    frame = spark.createDataFrame(
        of_spark, columns.add("photo", "string").add(StructType.fromDDL("label array<string>")[0])
    )
    features = {"ids": sds.Category("ids"), "steps": "steps", "vector": "vector", "photo": sds.Image("photo")}
    here = write_frame(tmp_path / "here", pd.DataFrame(rows, columns=frame.columns), features=features, val_data=None)
    there = copied(frame.coalesce(2), tmp_path / "spark", "custom", features=features)
    assert rows_and_statistics(there) == rows_and_statistics(here)


def test_the_commands_take_a_table_of_the_catalog(table, run, spark, tmp_path, capsys):
    spark.createDataFrame(table).coalesce(1).createOrReplaceGlobalTempView("visits")
    assert main(["predict", run.path, "global_temp.visits", str(tmp_path / "out.csv")]) == 0
    with (tmp_path / "out.csv").open(newline="") as file:
        predictions = [float(row["prediction"]) for row in csv.DictReader(file)]
    np.testing.assert_allclose(predictions, run.transform(routes.as_pandas(table)).prediction, rtol=1e-6)
    assert main(["evaluate", run.path, "--data", "global_temp.visit"]) == 2
    assert "or in Spark's catalog" in capsys.readouterr().err


def test_a_wide_frame_with_nulls_gives_the_dataset_that_the_driver_writes(table, spark, tmp_path):
    for number in range(60):
        table = table.append_column(f"more.{number}", table["kg" if number % 2 else "visits"])
    here = write_frame(tmp_path / "here", routes.as_pandas(table), "tabular", label="y", val_data=None)
    frame = spark.createDataFrame(table).coalesce(2)
    assert rows_and_statistics(copied(frame, tmp_path / "spark", label="y")) == rows_and_statistics(here)
