"""What Spark adds to a table: its own types, Delta, partitions and a session's zone."""

import contextlib
import datetime
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from deltalake import write_deltalake
from PIL import Image
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql.types import StructType
from torch import nn

import sparkdl_sync as sds
from sparkdl_sync.cluster.spark.executors import Executors
from sparkdl_sync.schedule import shards
from sparkdl_sync.storage import locate
from tests.images import encoded, pixels
from tests.support import manifest_of, stored_rows, weights_of
from tests.table_logs import overwritten_delta_table
from tests.tables import numbers_in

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


def test_a_long_sparse_vector_is_stored_sparse(spark, tmp_path):
    words = spark.createDataFrame([(Vectors.sparse(2**18, {n: 1.0}), n % 2) for n in range(60)], ["features", "label"])
    run = sds.fit(nn.Linear(2**18, 2), data=words.coalesce(1), run=tmp_path / "words", epochs=1)
    assert sum(file.stat().st_size for file in (tmp_path / "words").rglob("part-*.parquet")) < 20_000
    expected = (run.model.weight[:, 0] + run.model.bias).softmax(0).tolist()
    assert list(run.transform(words.limit(1)).first().probability) == pytest.approx(expected)


def dataset_of(run):
    (dataset,) = Path(run).glob(".data/table-*")
    return dataset


def test_an_overwritten_delta_table_trains_and_validates_on_its_current_rows(tmp_path):
    current = {"x": list(range(500)), "label": [0, 1] * 250}
    table = overwritten_delta_table(tmp_path / "table", current | {"label": [1, 0] * 250}, current)
    dataset = dataset_of(
        sds.fit(nn.Linear(1, 2), data=table, val_data=table, features="x", run=tmp_path / "run", epochs=1)
    )
    expected = [(x, x % 2) for x in range(500)]
    assert sorted(numbers_in(dataset, "train")) == sorted(numbers_in(dataset, "val")) == expected


def test_a_partitioned_delta_table_has_its_partition_values_and_its_later_columns(spark, tmp_path):
    day = datetime.date(2024, 2, 29)
    current = {"x": [1, 2, 3], "shop": ["a b+é", "50%/[c]*", None], "day": [day] * 3, "lot": [7, -8, None]}
    options = {"partition_by": ["shop", "day", "lot"]}
    table = overwritten_delta_table(tmp_path / "a+b table", current | {"x": [4, 5, 6]}, current, **options)
    later = {"x": [9], "shop": ["007"], "day": [day], "lot": [7], "note": ["new"]}
    write_deltalake(table, pa.table(later), mode="append", schema_mode="merge", **options)
    with contextlib.ExitStack() as stack:
        frame = Executors(stack, None, []).read_parquet(locate(table))
    assert frame.columns == ["x", "shop", "day", "lot", "note"]
    assert sorted(map(tuple, frame.collect())) == [
        (1, "a b+é", day, 7, None),
        (2, "50%/[c]*", day, -8, None),
        (3, None, day, None, None),
        (9, "007", day, 7, "new"),
    ]


def test_the_dataset_does_not_depend_on_the_partitions(spark, tmp_path):
    """Half of the rows are much repeated, and half are not."""
    columns = ["if(id < 2000, id % 2, id / 7) AS size", "concat('shop ', id % 3) AS shop", "id % 2 AS label"]
    frame = spark.range(0, 4000, 1, 1).selectExpr(*columns)
    frame.repartition(3).write.parquet(str(tmp_path / "table"))
    one, three = (
        dataset_of(sds.fit("tabular", data=data, run=tmp_path / name, max_steps=1))
        for name, data in {"one": frame, "three": tmp_path / "table"}.items()
    )
    assert manifest_of(three) == manifest_of(one)
    assert stored_rows(three, "train") == stored_rows(one, "train")


def test_a_frame_with_no_clear_column_of_images_is_refused_in_the_words_of_fit(spark, tmp_path):
    with pytest.raises(sds.UsageError, match=r"is the image: it has id .*Name it with features=, which also takes num"):
        sds.fit(nn.Linear(1, 1), data=spark.range(3), run=tmp_path)


def test_paths_of_large_images_give_files_of_the_usual_size(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "FILE_BYTES", 4_000_000)
    for n in range(48):
        (tmp_path / f"{n}.bmp").write_bytes(encoded(pixels(n, 400, 400), "BMP"))  # 480 kB
    rows = [(str(tmp_path / f"{n}.bmp"), n % 2) for n in range(48)]
    frame = spark.createDataFrame(rows, "path string, label int").coalesce(1)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    options = {"features": {"input": sds.Image("path")}, "image": {"size": 8}, "max_steps": 1}
    run = sds.fit(model, data=frame, val_data=frame.limit(2), run=tmp_path / "run", **options)
    sizes = [file.stat().st_size for file in dataset_of(run).glob("train/*.parquet")]
    assert len(sizes) == 6  # for 23 MB
    assert max(sizes) < 2 * shards.FILE_BYTES


def test_several_labels_for_a_path_are_the_same_from_a_list_and_from_an_array(spark, tmp_path):
    tags = [["red", "green", "blue"][n % 3 : n % 4] for n in range(24)]
    for n in range(24):
        (tmp_path / f"{n}.png").write_bytes(encoded(pixels(n)))
    listed = tmp_path / "labels.csv"
    listed.write_text("image,label\n" + "".join(f"{n}.png,{' | '.join(tags[n])}\n" for n in range(24)))
    rows = [(str(tmp_path / f"{n}.png"), tags[n]) for n in range(24)]
    frame = spark.createDataFrame(rows, "image string, label array<string>").coalesce(1)
    settings = {"epochs": 2, "batch_size": 8, "micro_batch": 8, "exact": True}
    run = sds.fit("small-images", data=frame, val_data=frame, run=tmp_path / "run", **settings)
    assert run.classes == ["blue", "green", "red"]
    settings["data.label_separator"] = "|"
    from_list = sds.fit("small-images", data=listed, val_data=listed, run=tmp_path / "listed", **settings)
    assert weights_of(from_list) == weights_of(run)


def test_a_run_on_folders_is_evaluated_on_a_frame_of_paths(spark, source, exact_run):
    files = [(str(file), file.parent.name) for file in source.glob("val/*/*")]
    measured = exact_run.evaluate(spark.createDataFrame(files, "path string, label string").coalesce(1))
    assert measured == pytest.approx({name: exact_run.metrics[name] for name in measured}, abs=1e-5)


@pytest.mark.parametrize("split", [{"time": "day"}, {"group": "shop"}], ids=["time", "group"])
def test_a_dataframe_is_split_and_updated_as_the_same_rows_of_pandas_are(spark, tmp_path, split):
    def prepared(name, frame):
        sds.prepare(frame, tmp_path / name, features=["n"], label="y", split=split, update=True)
        return {side: sorted(row["n"] for row in stored_rows(tmp_path / name, side)) for side in ("train", "val")}

    columns = ["id AS n", "date_add('2024-01-01', int(id % 50)) AS day", "string(id % 37) AS shop", "id % 2 AS y"]
    for first in (0, 400):
        frame = spark.range(first, first + 400, 1, 3).selectExpr(*columns)
        sides = prepared("spark", frame)
        assert sides == prepared("pandas", frame.toPandas())
    trains, validates = ({n % (50 if "time" in split else 37) for n in side} for side in sides.values())
    assert (sorted(sides["train"] + sides["val"]), trains & validates) == (list(range(800)), set())
