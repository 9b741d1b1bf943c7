"""What Spark itself writes for us: scored tables and saved stages."""

import shutil

import pandas as pd
import pytest
from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.dataset.writing import preparation
from sparkdl_sync.driver.prediction import check_prediction, predict
from sparkdl_sync.storage import locate
from tests.strangers import contents, edit, put


def test_a_table_of_our_predictions_may_be_replaced_until_a_user_adds_to_it(spark, exact_run, dataset, tmp_path):
    out = tmp_path / "scores"
    paths = locate(exact_run), locate(dataset), locate(out)
    predict(*paths, None, overwrite=False)
    assert len(pd.read_parquet(out)) == 53
    assert (list(tmp_path.iterdir()), out.stat().st_mode & 0o777) == ([out], 0o700)
    with pytest.raises(sds.UsageError, match="add --overwrite"):
        check_prediction(*paths, overwrite=False)

    spark.read.parquet(str(out)).write.parquet(str(tmp_path / "mine"))
    with pytest.raises(sds.UsageError, match="never replaced"):
        check_prediction(*paths[:2], locate(tmp_path / "mine"), overwrite=True)

    shutil.copy(next(out.glob("part-*")), out / "kept.parquet")
    put(out, ".git/HEAD")
    with pytest.raises(sds.UsageError, match=r"would also delete \.git/HEAD, kept\.parquet,"):
        check_prediction(*paths, overwrite=True)


def test_a_saved_stage_is_replaced_only_when_asked_and_only_if_it_holds_nothing_else(spark, tmp_path):
    path = str(tmp_path / "stage")
    sds.Estimator(nn.Linear(2, 1), epochs=1).save(path)
    ours = tmp_path / "stage" / "sparkdl-sync"
    assert ours.stat().st_mode & 0o777 == 0o700
    ours.chmod(0o755)
    second = sds.Estimator("small-images", epochs=2)
    with pytest.raises(sds.UsageError, match=r"add \.write\(\)\.overwrite\(\)"):
        second.save(path)
    second.write().overwrite().save(path)
    assert ours.stat().st_mode & 0o777 == 0o755
    assert sds.Estimator.load(path).getOrDefault("model") == "small-images"

    edit(ours / "stage.json")
    with pytest.raises(sds.UsageError, match=r"stage\.json changed"):
        second.write().overwrite().save(path)

    put(tmp_path / "stage", "metadata/_notes.md")
    before = contents(tmp_path)
    with pytest.raises(sds.UsageError, match=r"metadata/_notes\.md"):
        second.write().overwrite().save(path)
    assert contents(tmp_path) == before


def test_an_executors_full_disk_in_prepare_is_one_line(spark, source, tmp_path, monkeypatch):
    def write(*_):
        with open("/dev/full", "wb", buffering=0) as file:
            file.write(b"rows")

    monkeypatch.setattr(preparation, "is_mostly_grey", write)
    with pytest.raises(sds.SparkdlError) as failure:
        sds.prepare(source, tmp_path / "data")
    assert str(failure.value) == (
        "A disk or quota is full ([Errno 28] No space left on device). Make room, and repeat the command."
    )
