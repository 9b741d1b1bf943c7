"""A dict of features, row weights and several labels, from a DataFrame to its predictions."""

import copy
import io

import numpy as np
import pytest
import torch
from PIL import Image
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql.types import StructType
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.cluster.launch import gang
from sparkdl_sync.serving import large_models
from tests.images import encoded, pixels
from tests.support import weights_of

pytestmark = pytest.mark.usefixtures("spark", "quick_gangs")

BIG = 2**60  # Doubles cannot tell these ids from their neighbours.
FEATURES = {
    "user": sds.Category("user id"),
    "genres": sds.Category("genres"),
    "code": "code",
    "price": "price",
    "flag": "flag",
    "steps": "steps",
    "words": "words",
    "photo": sds.Image("photo"),
}
COLUMNS = (
    "`user id` long, genres array<string>, code long, price double, flag boolean, steps array<array<float>>, "
    "photo binary, label string"
)
PIXEL_MEAN = np.array([0.485, 0.456, 0.406])
PIXEL_STD = np.array([0.229, 0.224, 0.225])


def row(n, user=None):
    return (
        BIG + n % 4 if user is None else user,
        ["drama", None, "war"][: n % 4],
        BIG + n % 7,
        n / 10,
        n % 2 == 0,
        [[float(n), float(step)] for step in range(n % 3)],
        encoded(pixels(n)),
        "ab"[n % 2],
        Vectors.sparse(10**6, {n: 2.0}),
    )


def frame_of(spark, rows):
    return spark.createDataFrame(rows, StructType.fromDDL(COLUMNS).add("words", VectorUDT())).coalesce(2)


class Everything(nn.Module):
    """It checks what it is given, and every feature moves its outputs."""

    def __init__(self, sizes):
        super().__init__()
        self.users = nn.Embedding(sizes["user"], 1)
        self.genres = nn.Embedding(sizes["genres"], 1)
        self.out = nn.Linear(8, 2)

    def forward(self, user, genres, genres_mask, code, price, flag, steps, steps_mask, words, photo):
        assert [each.dtype for each in (user, code, price, flag)] == [torch.int64] * 2 + [torch.float32, torch.bool]
        assert (user.ndim, steps.shape, words.is_sparse) == (1, (*steps_mask.shape, 2), True)
        parts = [
            self.users(user)[:, 0],
            (self.genres(genres)[..., 0] * genres_mask).sum(1),
            (code - BIG) / 7,
            price / 4,
            flag.float(),
            ((steps.sum(2) + 1) * steps_mask).sum(1) / 40,
            torch.mv(words, torch.arange(10.0**6)) / 80,
            photo.mean((1, 2, 3)),
        ]
        return self.out(torch.stack(parts, 1))


def by_hand(model, values):
    """Apply the model to one row, with the vocabularies written out."""
    user, genres, code, price, flag, steps, photo, _, words = values
    image = (np.asarray(Image.open(io.BytesIO(photo))) / 255 - PIXEL_MEAN) / PIXEL_STD
    logits = model(
        user=torch.tensor([{BIG + n: n + 1 for n in range(4)}.get(user, 0)]),
        genres=torch.tensor([[{"drama": 1, "war": 2}.get(genre, 0) for genre in genres]], dtype=torch.int64),
        genres_mask=torch.ones(1, len(genres)),
        code=torch.tensor([code]),
        price=torch.tensor([price]),
        flag=torch.tensor([flag]),
        steps=torch.tensor(steps).view(1, len(steps), 2),
        steps_mask=torch.ones(1, len(steps)),
        words=torch.tensor(words.toArray()).float()[None].to_sparse(),
        photo=torch.tensor(image).float()[None],
    )
    return logits.softmax(1)[0].tolist()


def test_each_feature_reaches_the_model_in_its_own_type_in_training_and_in_scoring(spark, tmp_path):
    unseen = [row(n, user=BIG + 9) for n in range(4)] + [(None, *row(5)[1:]), row(6), row(7)]
    train, val = frame_of(spark, list(map(row, range(40)))), frame_of(spark, unseen)
    run = sds.fit(Everything, data=train, val_data=val, features=FEATURES, run=tmp_path, epochs=2, lr=0.05)
    assert run.vocabulary == {"user": [None, BIG, BIG + 1, BIG + 2, BIG + 3], "genres": [None, "drama", "war"]}

    expected = np.array([by_hand(run.model, values) for values in unseen])
    assert run.metrics["val_loss"] == pytest.approx(-np.log(expected[range(7), [0, 1, 0, 1, 1, 0, 1]]).mean(), abs=1e-4)
    broken = [(*row(1)[:3], None, *row(1)[4:]), (*row(1)[:5], [[1.0]], *row(1)[6:]), (*row(1)[:6], b"?", *row(1)[7:])]
    scored = sds.load(run, model=Everything).transform(frame_of(spark, unseen + broken).drop("label")).collect()
    assert np.array([each.probability for each in scored[:7]]) == pytest.approx(expected, abs=1e-4)
    assert [each.error for each in scored[7:9]] == [
        "price is null or not finite",
        "steps does not have the shape any x 2",
    ]
    assert (scored[9].prediction, bool(scored[9].error)) == (None, True)
    assert sum(file.stat().st_size for file in tmp_path.rglob("part-*.parquet")) < 100_000


@pytest.fixture(scope="module")
def weighted():
    random = np.random.default_rng(0)
    points = random.normal(size=(32, 2)).astype("float32")
    return points, random.integers(2, size=32), random.choice([0, 0.5, 4], 32)


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0]))], ids=["usual", "own"])
def test_row_weights_give_the_weighted_mean_of_plain_torch(loss, spark, weighted, tmp_path):
    frame = spark.createDataFrame(
        zip(*(column.tolist() for column in weighted), strict=True), "features array<float>, label int, w double"
    ).coalesce(1)
    model = nn.Linear(2, 2)
    settings = {"epochs": 1, "batch_size": 32, "micro_batch": 8, "optimizer": lambda p: torch.optim.SGD(p, lr=1.0)}
    run = sds.fit(model, data=frame, val_data=frame, weight="w", loss=loss, metrics=["auc"], run=tmp_path, **settings)

    points, labels, weights = map(torch.tensor, weighted)
    by_row = weights * (1 if loss is None else loss.weight[labels])
    plain = copy.deepcopy(model)
    (nn.functional.cross_entropy(plain(points), labels, reduction="none") * by_row / by_row.sum()).sum().backward()
    torch.optim.SGD(plain.parameters(), lr=1.0).step()
    torch.testing.assert_close(run.model.state_dict(), plain.state_dict())
    positive = plain(points).softmax(1)[:, 1].detach()
    assert run.metrics["val_auc"] == pytest.approx(roc_auc_score(labels, positive, sample_weight=weights))
    assert run.metrics["val_top1"] == pytest.approx(np.average((positive > 0.5) == labels, weights=weights))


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


def test_a_recipe_learns_several_labels_for_an_image_from_a_list_or_an_array(spark, tmp_path):
    colours = np.array(["red", "green", "blue"])
    lit = np.random.default_rng(0).random((96, 3)) < 0.5
    rows = []
    for n, flags in enumerate(lit):
        (tmp_path / f"{n}.png").write_bytes(encoded(pixels(n) // 4 + (flags * 180).astype("uint8")))
        rows.append((str(tmp_path / f"{n}.png"), colours[flags].tolist()))
    listed = tmp_path / "labels.csv"
    listed.write_text("image,label\n" + "".join(f"{n}.png,{' | '.join(tags)}\n" for n, (_, tags) in enumerate(rows)))
    frame = spark.createDataFrame(rows, "image string, label array<string>").coalesce(1)
    settings = {"epochs": 15, "batch_size": 32, "metrics": ["f1"], "exact": True}
    run = sds.fit("small-images", data=frame, val_data=frame, run=tmp_path / "run", **settings)
    assert run.classes == sorted(colours)
    predicted = [[colour in each.prediction for colour in colours] for each in run.transform(frame).collect()]
    assert 0.9 < run.metrics["val_f1"] == pytest.approx(f1_score(lit, predicted, average="macro"))

    settings["data.label_separator"] = "|"
    from_list = sds.fit("small-images", data=listed, val_data=listed, run=tmp_path / "listed", **settings)
    assert weights_of(from_list) == weights_of(run)


class Shop(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(3, 2)

    def forward(self, user, price):
        return self.users(user) * price[:, None]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"user": "name", "price": "price"}, r"name has the type string.*sds.Category\('name'\)"),
        ({"user": "user", "price": "holes"}, "holes is null or not finite in 20 of 40 rows"),
        ({"user": "user", "price": "label"}, "label is also a feature"),
        ({"user": "user", "cost": "price"}, "features are called user, cost, and Shop.forward takes user, price"),
        ({"user": "price", "price": "price"}, r"fails on user \(float32, rows\), price"),
        ([sds.Category("user")], "go in a dict"),
    ],
    ids=range(6),
)
def test_features_that_do_not_fit_are_named_before_training(features, message, spark, tmp_path):
    columns = ["id % 3 AS user", "string(id) AS name", "id / 9 AS price", "if(id < 20, null, id / 2) AS holes"]
    frame = spark.range(0, 40, 1, 1).selectExpr(*columns, "id % 2 AS label")
    with pytest.raises(sds.UsageError, match=message):
        sds.fit(Shop, data=frame, features=features, run=tmp_path)
    assert not (tmp_path / "status.json").exists()


def test_a_list_of_features_suits_the_model_that_it_is_for(spark, tmp_path):
    frame = spark.range(0, 60, 1, 1).selectExpr(
        "id % 3 AS user", "id / 9 AS price", "id + 16777216 AS sku", "id % 2 AS label"
    )
    by_argument = sds.fit(Shop, data=frame, features=["user", "price"], run=tmp_path / "shop", epochs=1)
    assert by_argument.transform(frame).where("error IS NULL").count() == 60
    with pytest.raises(sds.UsageError, match="sku has ids above 16,777,216"):
        sds.fit(nn.Embedding(3, 2), data=frame, features=["sku"], run=tmp_path / "ids")

    words = spark.createDataFrame([(Vectors.sparse(2**18, {n: 1.0}), n % 2) for n in range(60)], ["features", "label"])
    run = sds.fit(nn.Linear(2**18, 2), data=words.coalesce(1), run=tmp_path / "words", epochs=1)
    assert sum(file.stat().st_size for file in (tmp_path / "words").rglob("part-*.parquet")) < 20_000
    expected = (run.model.weight[:, 0] + run.model.bias).softmax(0).tolist()
    assert list(run.transform(words.limit(1)).first().probability) == pytest.approx(expected)


def test_a_loss_of_ones_own_may_take_outputs_of_any_shape(spark, tmp_path):
    def gaussian(outputs, labels):
        return ((outputs[:, 0] - labels).square() / outputs[:, 1].exp() + outputs[:, 1]).mean()

    frame = spark.range(0, 40, 1, 1).selectExpr("array(id / 40) AS x", "id / 7 AS label")
    run = sds.fit(nn.Linear(1, 2), data=frame, val_data=frame, features={"x": "x"}, loss=gaussian, run=tmp_path)
    outputs = torch.tensor([each.prediction for each in run.transform(frame).collect()])
    assert run.metrics["val_loss"] == pytest.approx(gaussian(outputs, torch.arange(40) / 7).item())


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


def test_any_model_is_evaluated_on_a_frame(spark, source, exact_run, tmp_path):
    frame = spark.range(0, 50, 1, 1).selectExpr("id / 50 AS x", "array(id % 3, 1) AS v", "id / 7 AS label")
    run = sds.fit(nn.Linear(3, 1), data=frame, val_data=frame, features=["x", "v"], loss=nn.L1Loss(), run=tmp_path)
    assert {"train_loss": run.metrics["train_loss"]} | run.evaluate(frame) == pytest.approx(run.metrics)
    assert [path.name[:6] for path in (tmp_path / ".data").iterdir()] == ["table-"]

    files = [(str(file), file.parent.name) for file in source.glob("val/*/*")]
    measured = exact_run.evaluate(spark.createDataFrame(files, "path string, label string").coalesce(1))
    assert measured == pytest.approx({name: exact_run.metrics[name] for name in measured}, abs=1e-5)
