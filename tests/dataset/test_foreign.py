"""Parquet that we did not write, read where it lies."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkdl_sync as sds
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.config.schema import Data
from sparkdl_sync.dataset import foreign
from sparkdl_sync.dataset.foreign import require_mixed
from sparkdl_sync.dataset.opening import open_dataset
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.driver.training import train
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs import identity
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.schedule import order, shards
from sparkdl_sync.storage import locate
from tests import inline, layouts
from tests.images import encoded, pixels
from tests.layouts import parquet, saved
from tests.support import train_locally, weights_of


def read_all(path, name, columns=None):
    root, manifest = open_dataset(locate(path), columns)
    split = manifest.splits[name]
    reader = SplitReader(root, manifest, name, ["image", "label"])
    rows = reader.rows_at(range(split.rows))
    return list(zip(rows["image"], rows["label"].to_pylist(), strict=True))


@pytest.mark.parametrize("files", [layouts.hugging_face, layouts.partitioned])
def test_splits_and_labels_are_those_of_the_files(files, tmp_path):
    for split in ("train", "val"):
        assert sorted(read_all(saved(tmp_path, files()), split)) == sorted(row[1:] for row in layouts.rows(split))


def sorted_table(folder):
    images = [encoded(pixels(n, label=n // 30)) for n in range(90)]
    columns = {"picture": images, "age": range(90), "kind": ["ant"] * 30 + ["bee"] * 30 + ["cat"] * 29 + [None]}
    return saved(folder, {"all.parquet": parquet(columns, row_group_size=7)}) / "all.parquet", images


def test_a_tenth_of_each_class_is_held_out_and_a_row_without_a_label_is_left_out(tmp_path):
    file, images = sorted_table(tmp_path)
    with pytest.raises(UsageError, match=r"Name it with data\.label_column=NAME"):
        open_dataset(locate(file))
    train, val = (read_all(file, split, Data(label_column="kind")) for split in ("train", "val"))
    assert Counter(label for _, label in val) == {0: 3, 1: 3, 2: 3}
    assert sorted(train + val) == sorted((raw, n // 30) for n, raw in enumerate(images[:89]))


def test_copies_and_the_images_of_a_patient_stay_on_one_side(tmp_path):
    photos = [encoded(pixels(n, 4, 4)) for n in range(120)]
    patients = [n // 4 for n in range(120)]
    columns = {"image": photos * 2, "patient": patients * 2, "label": [patient % 2 for patient in patients] * 2}
    saved(tmp_path, {"all.parquet": parquet(columns, row_group_size=50)})
    train, val = ({photos.index(raw) // 4 for raw, _ in read_all(tmp_path, split)} for split in ("train", "val"))
    assert (len(train), len(val), open_dataset(locate(tmp_path))[1].group) == (26, 4, "patient")
    del columns["patient"]
    saved(tmp_path, {"all.parquet": parquet(columns, row_group_size=50)})
    train, val = (set(read_all(tmp_path, split)) for split in ("train", "val"))
    assert (len(train), len(val)) == (108, 12)


def test_a_run_of_an_earlier_release_keeps_the_rows_that_it_held_out_by_their_numbers(tmp_path, monkeypatch):
    file, images = sorted_table(tmp_path)
    monkeypatch.setattr(identity, "ignored", lambda _: ["newer defaults"])
    root, manifest = open_dataset(locate(file), Data(label_column="kind"), RunFolder(locate(tmp_path / "run")))
    held = shards.held_out(list(map(str, range(89))), ["ant"] * 30 + ["bee"] * 30 + ["cat"] * 29, 0.1, 0)
    validating = SplitReader(root, manifest, "val", ["image", "label"]).rows_at(range(9))["image"]
    assert list(validating) == [images[n] for n in np.flatnonzero(held)]


def test_sorted_rows_that_are_few_are_shuffled_whole_and_train_alike_on_any_gang(tmp_path):
    file, _ = sorted_table(tmp_path)
    settings = {"exact": True, "epochs": 4, "batch_size": 16, "micro_batch": 8, "data.label_column": "kind"}
    config = resolve("small-images", settings | {"device": "cpu"})
    train(config, locate(file), locate(tmp_path / "one"), 1, inline.in_this_process)
    one = sds.load(tmp_path / "one")
    assert (one.classes, one.metrics["val_count"], one.metrics["val_top1"]) == (["ant", "bee", "cat"], 9, 1)
    assert weights_of(train_locally(file, tmp_path / "two", 2, **settings)) == weights_of(one)


def test_sorted_rows_that_are_too_many_to_shuffle_whole_are_refused(tmp_path, monkeypatch):
    file, _ = sorted_table(tmp_path)
    monkeypatch.setattr(order, "SHUFFLE_WHOLE_BYTES", 1000)
    with pytest.raises(UsageError, match=r"sorted or grouped by class.*sparkdl-sync prepare"):
        require_mixed(*open_dataset(locate(file), Data(label_column="kind")))


@given(st.lists(st.integers(300, 3000), min_size=2, max_size=30), st.integers(20, 100))
def test_sorted_rows_are_told_from_shuffled_ones_however_unbalanced(class_sizes, group_rows):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)

    def clumping(rows):
        return foreign.clumping([Counter(rows[i : i + group_rows].tolist()) for i in range(0, len(rows), group_rows)])

    assert clumping(np.random.default_rng(0).permutation(labels)) < foreign.MOST_CLUMPING < clumping(labels)
