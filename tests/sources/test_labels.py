"""A label is never a split, and its spellings are one class."""

import base64
import random

import pytest

from sparkdl_sync.dataset.opening import open_dataset
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.layouts.labels import split_in, usual_spellings
from sparkdl_sync.storage import locate
from tests import layouts
from tests.layouts import found_in, parquet, saved
from tests.support import manifest_of, write_dataset

RAW = layouts.rows("val")[0][1]


def labels_by_split(found):
    return {name: sorted(file.label for file in files if file.label) for name, files in found.splits.items()}


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("label=valid/part-0.parquet", None),
        ("split=test/label=train/part-0.parquet", "test"),
        ("val/status=test/part-0.parquet", "val"),
        ("is_valid=false/part-0.parquet", None),
        ("data_set=val/part-0.parquet", "val"),
    ],
)
def test_only_a_partition_about_splits_names_one(path, split):
    assert split_in(path) == split


@pytest.mark.parametrize("column", ["label", "type", "split"])
def test_a_partition_of_labels_is_no_split(column, tmp_path):
    names = ["test", "train", "valid"]
    saved(tmp_path, {f"{column}={name}/part-0.parquet": parquet({"image": [RAW] * 10}) for name in names})
    assert labels_by_split(found_in(tmp_path, label_column=column)) == {"train": sorted(names * 10)}


def test_a_partition_of_labels_is_no_split_where_it_lies(tmp_path):
    saved(tmp_path, {f"label={name}/part-0.parquet": parquet({"image": [RAW] * 10}) for name in ("valid", "forged")})
    _, manifest = open_dataset(locate(tmp_path))
    assert {name: split.rows for name, split in manifest.splits.items()} == {"train": 18, "val": 2}


def test_a_lists_label_column_may_be_called_split(tmp_path):
    saved(tmp_path, {"1.png": RAW, "2.png": RAW, "a.csv": "file,split\n1.png,valid\n2.png,torn\n"})
    assert labels_by_split(found_in(tmp_path, label_column="split")) == {"train": ["torn", "valid"]}


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        (["train", "bus"], ["bus", "train"]),
        (["train/steam", "bus/city", "car/red"], ["bus", "car", "train"]),
        (["valid/monday", "invalid/monday"], ["invalid", "valid"]),
        (["train/cat", "train/dog", "extra/cat", "spare/dog"], ["cat", "dog"]),
    ],
)
def test_a_class_folder_may_be_named_like_a_split(folders, labels, tmp_path):
    found = found_in(saved(tmp_path, {f"{folder}/1.png": RAW for folder in folders}))
    assert labels_by_split(found) == {"train": labels}


SPELLINGS = ["Sea lion", "sea lion", "sea lion", "SEA  LION", "dog"]
SOURCES = {
    "folders": {f"{label}/{n}.png": RAW for n, label in enumerate(SPELLINGS)},
    "list": {f"{n}.png": RAW for n in range(6)}
    | {"a.csv": "".join(f"{n}.png,{label}\n" for n, label in enumerate([*SPELLINGS, "NA"]))},
    "table": {"a.parquet": parquet({"image": [RAW] * 6, "label": [*SPELLINGS, "NA"]})},
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_spellings_of_a_label_are_one_class_and_na_is_none(source, tmp_path):
    found = found_in(saved(tmp_path, SOURCES[source]))
    assert labels_by_split(found) == {"train": ["dog", *["sea lion"] * 4]}


def test_a_class_may_be_spelt_otherwise_in_another_split_and_that_is_said(tmp_path, capsys):
    images = [raw for _, raw, _ in layouts.rows("train")]
    files = dict(zip(["train/cat/1.png", "train/cat/2.png", "val/Cat/3.png"], images, strict=False))
    assert manifest_of(write_dataset(saved(tmp_path / "source", files), tmp_path / "data"))["classes"] == ["cat"]
    assert "Read 'Cat' as 'cat'" in capsys.readouterr().err


def test_case_tells_letters_and_codes_apart():
    assert usual_spellings({"a": 2, "A": 3, "a ": 1, "zero": 2, "Zero": 1}) == {"a ": "a", "Zero": "zero"}
    assert usual_spellings({"iPhone": 2, "iphone": 1, "iPad": 1}) == {"iphone": "iPhone"}
    generator = random.Random(0)
    ids = [base64.b64encode(generator.randbytes(6)).decode() for _ in range(20)]
    assert usual_spellings(dict.fromkeys([*ids, *map(str.swapcase, ids)], 1)) == {}


def test_a_quote_left_open_in_a_list_is_refused(tmp_path):
    saved(tmp_path, {"1.png": RAW, "a.csv": '1.png,"cat\r2.png,dog\r'})
    with pytest.raises(UsageError, match="Is a quote left open"):
        found_in(tmp_path / "a.csv")
