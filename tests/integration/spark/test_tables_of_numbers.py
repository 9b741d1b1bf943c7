"""The dataset that `fit` makes of a table of numbers."""

import contextlib
import datetime
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from deltalake import write_deltalake
from pyspark.ml.linalg import Vectors

from sparkdl_sync.cluster.spark.executors import Executors
from sparkdl_sync.cluster.spark.tables import write_table
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.config.schema import CUSTOM
from sparkdl_sync.driver.given_data import GivenData, resolve_data
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from tests.support import manifest_of, stored_rows
from tests.table_logs import overwritten_delta_table

XOR = [(a, b, a ^ b) for a in (0, 1) for b in (0, 1)]

pytestmark = pytest.mark.usefixtures("spark")


def dataset_for(data, run, features, val_data=None):
    with contextlib.ExitStack() as stack:
        given = GivenData(data, val_data, features)
        folder = RunFolder(locate(run))
        _, dataset = resolve_data(resolve(CUSTOM, {}), given, folder, stack, None, 1)
    return Path(dataset.path)


def rows_of(dataset, split):
    """Give each stored row as its features followed by its label."""
    return [
        (*np.frombuffer(row["features"], np.float32).tolist(), *np.frombuffer(row["label"]).tolist())
        for row in stored_rows(dataset, split)
    ]


def test_an_overwritten_delta_table_trains_and_validates_on_its_current_rows(tmp_path):
    current = {"x": list(range(500)), "label": [0, 1] * 250}
    table = overwritten_delta_table(tmp_path / "table", current | {"label": [1, 0] * 250}, current)
    dataset = dataset_for(table, tmp_path / "run", ["x"], val_data=table)
    expected = [(x, x % 2) for x in range(500)]
    assert sorted(rows_of(dataset, "train")) == sorted(rows_of(dataset, "val")) == expected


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


def test_a_frame_with_no_clear_column_of_images_is_refused_in_the_words_of_fit(spark, tmp_path):
    with pytest.raises(UsageError, match=r"is the image: it has id .*Name it with features=, which also takes numbers"):
        dataset_for(spark.range(3), tmp_path, None)


def test_the_columns_whose_integers_float32_would_merge_are_named(spark, tmp_path, capsys):
    top = 2**24
    rows = [(top + k, top - k, [-top - k], Vectors.dense(0.5, top + k), top + k + 0.5, k % 2) for k in range(40)]
    names = ["id", "exact", "tokens", "vector", "price"]
    dataset_for(spark.createDataFrame(rows, [*names, "label"]).coalesce(1), tmp_path, names)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
    assert "whole numbers above 16,777,216 in id, tokens, vector. " in warning


def test_a_tenth_of_each_much_repeated_row_validates_whatever_the_partitions(spark, tmp_path, capsys):
    frame = spark.createDataFrame(XOR * 1000, "a int, b int, label int")
    one = dataset_for(frame.coalesce(1), tmp_path / "one", ["a", "b"])
    assert Counter(rows_of(one, "val")) == dict.fromkeys(XOR, 100)
    assert Counter(rows_of(one, "train")) == dict.fromkeys(XOR, 900)
    assert set(rows_of(one, "train")[:64]) == set(XOR), "the copies of a row lie together"
    assert "4 distinct rows in 4,000" in capsys.readouterr().err
    three = dataset_for(frame.repartition(3), tmp_path / "three", ["a", "b"])
    assert manifest_of(three) == manifest_of(one)
    assert rows_of(three, "train") == rows_of(one, "train")


def test_rows_with_few_copies_stay_in_one_split_beside_a_much_repeated_one(spark, tmp_path):
    rows = [(x, "rare") for x in range(1, 301)] * 2 + [(0, "common")] * 10_010
    dataset = dataset_for(spark.createDataFrame(rows, "x int, label string").coalesce(1), tmp_path, ["x"])
    train, val = (Counter(x for x, _ in rows_of(dataset, split)) for split in ("train", "val"))
    assert (train[0], val[0]) == (9009, 1001)
    assert train.keys() & val.keys() == {0}
    assert train + val == Counter(x for x, _ in rows)
    assert 15 <= len(val) - 1 <= 45
    assert manifest_of(dataset)["splits"]["val"]["class_rows"] == [1001, val.total() - 1001]


def test_a_run_of_the_first_release_keeps_its_split_of_repeated_rows(spark, tmp_path):
    frame = spark.createDataFrame([(x % 40, x % 2) for x in range(400)], "x int, label int").coalesce(1)
    # Commit 256a361 gave these rows this fingerprint.
    recorded = "760ed3d6e906a4433073769b1560fc65d5493ad0913167ef07266820ca131151"
    dataset = write_table(frame, None, ["x"], "label", 0, locate(tmp_path), recorded)
    assert manifest_of(Path(dataset.path))["fingerprint"] == recorded
