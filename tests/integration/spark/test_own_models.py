import functools

import numpy as np
import pytest
import torch
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from torch import nn
from torchvision import transforms

import sparkdl_sync as sds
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


def awkward():
    class Awkward(nn.Module):
        """It has frozen, unused, shared and seldom used parameters, a mask of infinities, and batch norm."""

        def __init__(self, dropout=0.0):
            super().__init__()
            self.frozen, self.unused, self.seldom = (
                nn.Linear(5, 8).requires_grad_(False),
                nn.Linear(3, 3),
                nn.Linear(8, 8),
            )
            self.first, self.second, self.out = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)
            self.second.weight = self.first.weight
            self.noise = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(dropout)) if dropout else nn.Identity()
            self.register_buffer("mask", torch.tensor([0, -torch.inf]))

        def forward(self, x):
            hidden = self.second(self.noise(self.first(self.frozen(x))).tanh())
            return self.out(self.seldom(hidden) if x[0, 0] > 1 else hidden)

    torch.manual_seed(0)
    return Awkward


FEATURES = ["a", "b.c", "vector"]


def test_a_users_model_loss_and_optimizer_train_as_in_a_plain_pytorch_loop(frame, tmp_path):
    model, rows = awkward()(), frame.where("a < 1").limit(24).cache()
    optimizer = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5)
    parts = {"loss": nn.HuberLoss(), "optimizer": optimizer, "metrics": {"worst": lambda out, y: (out - y).abs()}}
    sizes = {"epochs": 4, "batch_size": 24, "micro_batch": 8, "lr": {"decay_fractions": []}}
    run = sds.fit(
        model, data=rows, val_data=rows, features=FEATURES, label="y", run=tmp_path, workers=2, **parts, **sizes
    )

    x = torch.tensor([[row.a, *row["b.c"], *row.vector.toArray()] for row in rows.collect()]).float()
    y, plain = torch.tensor([[row.y] for row in rows.collect()]), optimizer(model.parameters())
    for _ in range(4):
        plain.zero_grad()
        nn.HuberLoss()(model(x), y).backward()
        plain.step()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), atol=1e-5, rtol=1e-4)
    assert (
        run.metrics["val_worst"]
        == run.metrics["val_mae"]
        == pytest.approx((model(x) - y).abs().mean().item(), abs=1e-5)
    )


def test_neither_partitions_nor_workers_nor_a_resume_change_a_users_model(frame, tmp_path):
    factory = functools.partial(awkward(), dropout=0.3)
    settings = {"features": FEATURES, "label": "y", "exact": True, "epochs": 3, "batch_size": 27, "micro_batch": 9}
    settings["transform"] = lambda x: x + 0.1 * torch.randn_like(x) * np.random.rand()
    whole = sds.fit(factory, data=frame.repartition(1), run=tmp_path / "whole", workers=1, **settings)
    frame.repartition(5).write.parquet(str(tmp_path / "table"))
    sds.fit(factory, data=tmp_path / "table", run=tmp_path / "cut", workers=3, max_steps=14, **settings)
    assert weights_of(sds.fit(factory, data=frame, run=tmp_path / "cut", workers=2, **settings)) == weights_of(whole)
    with pytest.raises(sds.UsageError, match="model: Awkward -> Linear"):
        sds.fit(nn.Linear(5, 1), data=frame, run=tmp_path / "cut", **settings)
    with pytest.raises(sds.UsageError, match=r"sds\.load\(run, model="):
        _ = sds.load(whole).model
    assert torch.equal(sds.load(whole, model=factory).model.out.weight, whole.model.out.weight)


@pytest.mark.parametrize(
    ("change", "features", "model", "message"),
    [
        (
            "if(a > 2, null, a) AS bad",
            ["a", "bad"],
            nn.Linear(2, 1),
            r"column bad is null, NaN or infinite in \d+ of 301",
        ),
        ("array(a, double('nan')) AS bad", ["bad"], nn.Linear(2, 1), "column bad is null, NaN"),
        ("array_repeat(a, int(a > 0) + 1) AS bad", ["bad"], nn.Linear(2, 1), "column bad has 1 to 2 values"),
        ("1 AS one", ["a", "side"], nn.Linear(2, 1), "column side has the type string"),
        ("1 AS one", ["vectr"], nn.Linear(2, 1), "Did you mean vector"),
        ("1 AS one", FEATURES, nn.Linear(4, 1), r"fails on 5 features \(a, b.c, vector\)"),
        ("1 AS one", FEATURES, nn.Linear(5, 3), "3 outputs, and the label y needs 1"),
    ],
    ids=range(7),
)
def test_a_bad_column_or_model_is_named_before_training(frame, change, features, model, message, tmp_path):
    with pytest.raises(sds.UsageError, match=message):
        sds.fit(model, data=frame.selectExpr("*", change), features=features, label="y", run=tmp_path / "run")
    assert not (tmp_path / "run" / "status.json").exists()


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
    assert ("No such file" in gone.error, null.error) == (True, "the image is null")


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
