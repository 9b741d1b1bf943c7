import csv
import os

import pytest

import sparkdl_sync as sds
from sparkdl_sync.driver.evaluation import evaluate
from sparkdl_sync.driver.gangs import on_spark
from sparkdl_sync.driver.prediction import predict
from sparkdl_sync.storage import locate
from tests.images import class_folders
from tests.support import weights_of, write_dataset

pytestmark = pytest.mark.usefixtures("spark")


def test_a_function_finds_the_ring_ready(capfd):
    def sum_ranks(offset, *, scale):
        import horovod.torch as hvd
        import torch

        hvd.init()
        print("ring of", hvd.size())
        return hvd.rank(), hvd.allreduce(torch.tensor(hvd.rank() + offset), op=hvd.Sum).item() * scale, os.getpid()

    results = sds.run(sum_ranks, args=[10], kwargs={"scale": 2}, workers=2, device="cpu")
    assert [result[:2] for result in results] == [(0, 42), (1, 42)]
    assert len({os.getpid(), *(result[2] for result in results)}) == 3
    assert "[rank 1] ring of 2" in capfd.readouterr().err


@pytest.mark.parametrize("backend", ["horovod", "torch"])
def test_a_workers_own_traceback_is_shown_and_not_its_peers_lost_connection(backend):
    def fail_on_one():
        import horovod.torch as hvd
        import torch

        if os.environ["RANK"] == "1":
            raise ValueError("bad row 17")
        (hvd.allreduce if backend == "horovod" else torch.distributed.all_reduce)(torch.ones(1))

    with pytest.raises(sds.WorkerError, match=r"(?s)rank 1.*in fail_on_one.*ValueError: bad row 17$") as caught:
        sds.run(fail_on_one, workers=2, backend=backend, device="cpu")
    assert "sparkdl_sync" not in str(caught.value)


def test_too_few_slots_are_reported_and_leave_no_run_behind(dataset, tmp_path):
    with pytest.raises(sds.UsageError, match=r"local\[4\]"):
        sds.fit("small-images", data=dataset, run=tmp_path / "run", workers=4, device="cpu")
    assert not (tmp_path / "run").exists()


def test_fit_on_barrier_tasks_equals_one_process_and_leaves_the_session_running(
    spark, dataset, exact_settings, exact_run, tmp_path
):
    before = spark.sparkContext.getConf().getAll()
    run = sds.fit("small-images", data=dataset, run=tmp_path, workers=2, device="cpu", **exact_settings)
    assert weights_of(run) == weights_of(exact_run)
    assert sds.load(tmp_path).metrics == run.metrics == exact_run.metrics
    assert run.history["step"].tolist() == list(range(1, 19))
    assert run.history.dropna()["epoch"].tolist() == [1, 2, 3]
    assert spark.sparkContext.getConf().getAll() == before
    assert spark.sparkContext.range(3).count() == 3


def test_evaluate_repeats_the_trainings_metrics_on_other_workers(dataset, exact_run):
    metrics = evaluate(locate(exact_run), locate(dataset), "val", 3, on_spark(None), "cpu")
    assert metrics == {name: value for name, value in exact_run.metrics.items() if name != "train_loss"}


def test_predict_on_a_dataset_keeps_its_columns_and_gives_the_reported_accuracy(dataset, exact_run, tmp_path):
    assert (
        predict(locate(exact_run), locate(dataset), locate(tmp_path / "out.csv"), None, overwrite=False)["rows"] == 53
    )
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert list(rows[0]) == ["id", "label", "prediction", "probability", "error"]
    assert sum(row["id"].split("/")[1] == row["prediction"] for row in rows) / 53 == exact_run.metrics["val_top1"]
    assert sorted(entry.name for entry in tmp_path.iterdir()) == [".out.csv.sparkdl-sync-receipt", "out.csv"]


def test_evaluate_matches_classes_by_name(source, exact_run, tmp_path):
    for split in ("train", "val"):
        (tmp_path / "cats" / split).mkdir(parents=True)
        (tmp_path / "cats" / split / "cat").symlink_to(source / split / "cat")
    cats = write_dataset(tmp_path / "cats", tmp_path / "cat-data")
    assert evaluate(locate(exact_run), locate(cats), "val", 1, on_spark(None), "cpu")["val_top1"] > 0.9
    dogs = write_dataset(class_folders(tmp_path / "dogs", {"train/dog": 1, "val/dog": 1}), tmp_path / "dog-data")
    with pytest.raises(sds.UsageError, match="not trained on: dog"):
        evaluate(locate(exact_run), locate(dogs), "val", 1, on_spark(None), "cpu")
