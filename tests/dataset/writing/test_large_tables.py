"""What a table costs to write stays within bounds, however large it is."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import sparkdl_sync as sds
from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.dataset.writing import staged_rows, statistics
from sparkdl_sync.driver import given_tables
from sparkdl_sync.schedule import shards
from sparkdl_sync.sources import partitions
from sparkdl_sync.storage import locate
from tests.tables import numbers_in, write_frame


def numbered(rows):
    return pd.DataFrame({"x": np.arange(rows) + 0.5, "y": np.arange(rows) / 7})


def test_the_held_out_rows_have_a_limit_and_the_others_train(tmp_path, monkeypatch):
    monkeypatch.setattr(staged_rows, "MOST_HELD_OUT", 400)
    table = numbered(20_000)
    splits = []
    for name, rows in (("forwards", table), ("backwards", table[::-1])):
        dataset = write_frame(tmp_path / name, rows, features=["x"], label="y", val_data=None)
        splits.append([[x for x, _ in numbers_in(dataset, split)] for split in ("train", "val")])
    train, val = splits[0]
    assert len(val) == pytest.approx(400, abs=60)
    assert sorted(train + val) == list(table.x)
    assert splits[1] == splits[0]


def test_given_validation_rows_have_no_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(staged_rows, "MOST_HELD_OUT", 400)
    dataset = write_frame(tmp_path, numbered(1000), features=["x"], label="y")
    assert len(numbers_in(dataset, "val")) == 1000


def test_the_sample_for_quantiles_is_of_the_table_and_not_of_each_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "_MOST_SAMPLED_ROWS", 2000)
    monkeypatch.setattr(partitions, "_ROWS_IN_A_BATCH", 500)
    sizes = []
    fitted = NumberColumn.fitted

    def noted(column, sample, extremes):
        sizes.append(len(sample))
        return fitted(column, sample, extremes)

    monkeypatch.setattr(NumberColumn, "fitted", noted)
    write_frame(tmp_path, numbered(20_000), "tabular", label="y")
    assert sizes == [pytest.approx(2000, rel=0.1)]


def test_files_of_photographs_that_are_given_by_path_go_by_their_true_size(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "FILE_BYTES", 2_000_000)
    monkeypatch.setattr(given_tables, "with_paths_scattered", lambda table, **_: table)
    noise = np.random.default_rng(0)
    paths = [str(tmp_path / f"{number}.png") for number in range(40)]
    for path in paths:
        Image.fromarray(noise.integers(256, size=(400, 400, 3), dtype=np.uint8)).save(path)  # 480 KB
    table = pd.DataFrame({"path": paths, "y": np.arange(40) / 7})
    dataset = write_frame(tmp_path / "data", table, features={"image": sds.Image("path")}, label="y")
    files = read_manifest(locate(dataset)).splits["train"].files
    assert len(files) >= 9
    assert max(file.size for file in files) < 5_000_000
