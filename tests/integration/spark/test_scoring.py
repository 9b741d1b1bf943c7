"""Scoring on executors: `predict`, `transform` and MLflow's `spark_udf`."""

import csv
import datetime
import json

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch

import sparkdl_sync as sds
from sparkdl_sync.cli import main
from tests.support import shared_data

pytestmark = pytest.mark.usefixtures("spark", "quick_gangs")


def test_the_commands_take_csv(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sparkdl_sync.cluster.spark.partitions._ROWS_IN_A_PIECE", 120)

    def command(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    lines = [f"{n};{n % 10},5;{'zü'[n % 2]};{'yes' if n % 10 > 4 else 'no'}" for n in range(500)]
    table = tmp_path / "table.csv"
    table.write_bytes("\r\n".join(["Loans;;;", "id;size;kind;Paid", *lines]).encode("cp1252"))
    settings = ["data.label_column=paid", "epochs=10", "metrics=f1"]
    run = tmp_path / "run"
    status = command("train", "tabular", "--data", table, "--val-data", table, "--run", run, *settings)
    assert (status["metrics"]["val_f1"], status["metrics"]["val_count"]) == (1, 500)
    measured = command("evaluate", run, "--data", table)
    assert measured == pytest.approx({name: status["metrics"][name] for name in measured})

    out = tmp_path / "50% é" / "out.csv"
    command("predict", run, table, out)
    scored = list(csv.DictReader(out.read_text().splitlines()))
    assert len(scored) == 500
    assert [(row["id"], row["prediction"]) for row in scored] == [(str(n), row["Paid"]) for n, row in enumerate(scored)]
    plan = command("plan", "tabular", "--data", table, "--images-per-second", 1000, *settings)
    assert plan["forecasts"][0]["seconds"] == pytest.approx(10 * 450 / 1000, rel=0.2)


@pytest.fixture
def in_new_york(spark):
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    yield
    spark.conf.unset("spark.sql.session.timeZone")


@pytest.mark.usefixtures("in_new_york")
def test_transform_and_spark_udf_score_in_any_zone_as_pandas_is_scored(spark, tmp_path):
    rows = []
    for n in range(400):
        day = datetime.date(1960, 1, 1) + datetime.timedelta(n * 73)
        size = n % 17 / 8
        cells = [size, n % 7, "abc"[n % 3], n % 5, n % 2 == 0, day, [size, 1.0], ["x", "y"][: n % 3]]
        cells[n % 8] = None if n % 3 == 0 else cells[n % 8]
        rows.append((*cells, "yes" if size + (day.weekday() > 4) > 1.5 else "no"))
    types = "size double, weight long, kind string, shop_id int, open boolean, day date, v array<double>"
    new = spark.createDataFrame([row[:-1] for row in rows[:40]], f"{types}, tags array<string>").coalesce(1)
    table = pd.DataFrame(rows, columns=[*new.columns, "label"])
    run = sds.fit("tabular", data=table, run=tmp_path / "run", epochs=8, batch_size=64)
    expected = run.transform(table[:40])
    probabilities = np.stack(expected.probability)
    assert probabilities[:, 0].std() > 0.1

    udf = mlflow.pyfunc.spark_udf(spark, run.export(tmp_path / "mlflow", format="mlflow"))
    for frame in (run.transform(new), new.select(udf().alias("scores")).select("scores.*")):
        scored = frame.collect()
        np.testing.assert_allclose([list(row.probability) for row in scored], probabilities, atol=5e-5)
        assert [(row.prediction, row.error) for row in scored] == [(name, None) for name in expected.prediction]


def test_predict_embeds_a_folder_of_images(exact_run, source, tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for number, file in enumerate(sorted(source.glob("val/*/*"))[::6]):
        (photos / f"{number}.png").write_bytes(file.read_bytes())
    paths = pd.DataFrame({"path": sorted(map(str, photos.iterdir()))})
    expected = np.stack(exact_run.transform(paths).probability)

    (photos / "broken.png").write_bytes(b"no image")
    for out in ("vectors", "vectors", "vectors.csv", "vectors.csv"):
        assert (
            main(["predict", exact_run.path, str(photos), str(tmp_path / out), "--output", "embedding", "--overwrite"])
            == 0
        )
    *good, broken = pd.read_parquet(tmp_path / "vectors").itertuples()
    assert (broken.id, broken.embedding, bool(broken.error)) == ("broken.png", None, True)
    embeddings = torch.tensor(np.stack([row.embedding for row in good]))
    np.testing.assert_allclose(exact_run.model.fc(embeddings).softmax(1).detach(), expected, atol=1e-5)
    first = next(csv.DictReader((tmp_path / "vectors.csv").read_text().splitlines()))
    assert json.loads(first["embedding"]) == embeddings[0].tolist()


def test_predict_embeds_with_a_pretrained_model(tmp_path):
    file = str(min(shared_data("flowers").glob("val/*/*")))
    assert main(["predict", "--pretrained", "resnet18.a1_in1k", file, str(tmp_path / "out")]) == 0
    expected = sds.Pretrained("resnet18.a1_in1k").transform(pd.DataFrame({"path": [file]})).embedding[0]
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "out").embedding[0], expected, atol=1e-4)


@pytest.mark.usefixtures("in_new_york")
def test_times_that_pandas_wrote_are_scored_and_spark_udf_does_not_guess_their_zone(spark, tmp_path):
    times = pd.date_range("2024-03-09", periods=120, freq="37min", unit="ns")
    table = pd.DataFrame({"seen": times, "sent": times.tz_localize("UTC"), "share": np.float32(0.1)})
    table["label"] = times.hour / 7
    run = sds.fit("tabular", data=table.astype({"seen": str}), run=tmp_path / "run", epochs=2)
    table.to_parquet(tmp_path / "table.parquet")
    assert main(["predict", run.path, str(tmp_path / "table.parquet"), str(tmp_path / "out.csv")]) == 0
    rows = pd.read_csv(tmp_path / "out.csv", parse_dates=["seen", "sent"], dtype={"share": str})
    np.testing.assert_allclose(rows.prediction, run.transform(table).prediction, rtol=1e-6)
    assert (list(rows.seen), list(rows.sent), set(rows.share)) == (list(table.seen), list(table.sent), {"0.1"})

    udf = mlflow.pyfunc.spark_udf(spark, run.export(tmp_path / "mlflow", format="mlflow"))
    frame = spark.sql("SELECT TIMESTAMP_NTZ'2024-03-09 10:00:00' AS seen, now() AS sent, 0.1D AS share")
    with pytest.raises(Exception, match="does not say whether the times in seen have a zone"):
        frame.select(udf()).collect()
