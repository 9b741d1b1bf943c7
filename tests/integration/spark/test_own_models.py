import numpy as np
import pytest
import torch
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from torch import nn
from torchvision import transforms

import sparkdl_sync as sds
from sparkdl_sync.cluster.launch import gang
from sparkdl_sync.serving import large_models
from tests.support import weights_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def frame(spark):
    rows = [
        (
            float(a),
            [float(b), float(c)],
            Vectors.sparse(2, {n % 2: float(d)}),
            float(a - 2 * b + d),
            "up" if a > 0 else "down",
        )
        for n, (a, b, c, d) in enumerate(np.random.default_rng(0).normal(size=(301, 4)))
    ]
    return spark.createDataFrame(rows, ["a", "b.c", "vector", "y", "side"]).cache()


FEATURES = ["a", "b.c", "vector"]


@pytest.mark.usefixtures("quick_gangs")
def test_a_users_image_model_and_transform_score_a_frame_and_keep_its_columns(spark, source, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LazyLinear(3))
    plain = transforms.Compose([transforms.Resize(8), transforms.ToTensor()])
    noisy = transforms.Compose([transforms.RandomCrop(8), transforms.ToTensor()])
    files = (
        spark.read.format("binaryFile")
        .load(f"{source}/train/*")
        .selectExpr("content", "split(path, '/')[size(split(path, '/')) - 2] AS kind")
    )
    sds.fit(
        model,
        data=files,
        run=tmp_path,
        transform=noisy,
        val_transform=plain,
        workers=1,
        lr=0.1,
        batch_size=16,
        epochs=4,
    )
    new = [(str(source / "val/bee/000.png"), Vectors.dense(1)), (str(source / "gone.png"), None), (None, None)]
    good, gone, null = sds.load(tmp_path).transform(spark.createDataFrame(new, ["path", "other"])).collect()
    assert (good.prediction, good.other, good.error, sum(good.probability)) == (
        "bee",
        Vectors.dense(1),
        None,
        pytest.approx(1),
    )
    assert [(row.prediction, row.probability) for row in (gone, null)] == [(None, None)] * 2
    assert ("No such file" in gone.error, null.error) == (True, "path is null")


@pytest.mark.usefixtures("quick_gangs")
def test_the_estimator_takes_weights_and_categories_and_is_saved_with_its_vocabulary(spark, tmp_path):
    clean = [(f"shop {n % 6}", n % 2, 1.0 + n / 100) for n in range(120)]
    frame = spark.createDataFrame(
        clean + [(shop, 1 - label, 0.0) for shop, label, _ in clean], "shop string, label int, w double"
    )
    parts = {"features": {"shop": sds.Category("shop")}, "weightCol": "w", "learningRate": 0.5, "runs": str(tmp_path)}
    sds.Estimator(nn.Embedding(7, 2), **parts).save(str(tmp_path / "estimator"))
    fitted = sds.Estimator.load(str(tmp_path / "estimator")).fit(frame.coalesce(1))
    assert fitted.run.metrics["val_top1"] == 1
    for _ in range(2):
        fitted.write().overwrite().save(str(tmp_path / "model"))
    scored = sds.Model.load(str(tmp_path / "model")).transform(frame.where("w > 0").coalesce(1)).collect()
    assert [each.prediction for each in scored] == [each.label for each in scored]


@pytest.mark.usefixtures("quick_gangs")
def test_large_weights_travel_through_the_run_and_give_the_same_model(spark, tmp_path, monkeypatch):
    frame = spark.range(0, 50, 1, 1).selectExpr("id", "id % 2 AS label")
    model = nn.Sequential(nn.Embedding(100_000, 4, sparse=True), nn.Linear(4, 2))
    options = {"data": frame, "val_data": frame, "features": {"id": "id"}, "epochs": 2, "exact": True}
    usual = sds.fit(model, run=tmp_path / "usual", **options)

    monkeypatch.setattr("sparkdl_sync.recipes.custom.large_models.LARGE_BYTES", 1000)
    monkeypatch.setattr(large_models, "LARGE_EXPORT_BYTES", 1000)
    sent = []
    pack = gang.pack
    monkeypatch.setattr(gang, "pack", lambda job: sent.append(pack(job)) or sent[-1])
    large = sds.fit(model, run=tmp_path / "large", workers=2, **options)
    assert weights_of(large) == weights_of(usual)
    assert large.evaluate(frame)["val_loss"] == usual.metrics["val_loss"]
    assert [len(job) < 100_000 for job in sent] == [True, True]
    expected = usual.model(torch.tensor([0])).softmax(1)[0].tolist()
    assert list(sds.load(large).transform(frame).first().probability) == pytest.approx(expected)


def test_cross_validation_picks_the_better_setting_and_is_saved_and_loaded(frame, tmp_path):
    parts = {"loss": nn.functional.l1_loss, "inputCols": FEATURES, "labelCol": "y", "runs": str(tmp_path), "workers": 1}
    estimator = sds.Estimator(nn.Linear(5, 1), epochs=20, batchSize=16, optimizer="sgd", **parts)
    grid = ParamGridBuilder().addGrid(estimator.learningRate, [1e-6, 0.02]).build()
    evaluator = RegressionEvaluator(labelCol="y")
    tuned = CrossValidator(
        estimator=estimator, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2, parallelism=2
    ).fit(frame)
    assert tuned.avgMetrics[0] > 1 > 0.1 > tuned.avgMetrics[1]
    tuned.save(str(tmp_path / "saved"))
    loaded = CrossValidatorModel.load(str(tmp_path / "saved"))
    assert evaluator.evaluate(loaded.transform(frame)) == evaluator.evaluate(tuned.transform(frame)) < 0.1
    again = loaded.getEstimator()
    assert (again.getOrDefault("loss"), again.getOrDefault("model").in_features) == (nn.functional.l1_loss, 5)


SCRIPTS = {
    "horovod": """
import sys, torch, horovod.torch as hvd
hvd.init()
model = torch.nn.Linear(1, 1, bias=False)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), model.named_parameters())
rank = hvd.rank()
""",
    "torch": """
import sys, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer, rank = torch.optim.SGD(model.parameters(), lr=1), torch.distributed.get_rank()
""",
}
STEP = """
if __name__ == "__main__":
    torch.nn.init.zeros_(next(model.parameters()))
    model(torch.tensor([rank * float(sys.argv[1])])).sum().backward()
    optimizer.step()
    print("weight", next(model.parameters()).item())
    sys.exit(0)
"""


@pytest.mark.parametrize(("script", "backend"), [("horovod", "auto"), ("torch", "auto"), ("torch", "torch")])
def test_an_existing_script_runs_unchanged(spark, script, backend, tmp_path, capfd):
    (tmp_path / "train.py").write_text(SCRIPTS[script] + STEP)
    sds.run(tmp_path / "train.py", args=[6], workers=2, backend=backend, device="cpu")
    assert "[rank 1] weight -3.0" in capfd.readouterr().err
