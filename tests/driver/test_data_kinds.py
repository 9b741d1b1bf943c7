"""What `fit` and `predict` take a path to hold. No JVM is needed to tell."""

import hashlib

import pytest

from sparkdl_sync.driver import data_kinds as kinds
from sparkdl_sync.driver.own_copies import place_of_copy
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from tests.layouts import parquet, saved

IMAGES = parquet({"image": [b"bytes"], "path": ["1.png"], "label": [0]})
NUMBERS = parquet({"x": [1.0], "y": [2.0], "label": [0]})


@pytest.mark.parametrize(
    ("files", "features", "expected"),
    [
        pytest.param({}, None, kinds.Absent, id="nothing"),
        pytest.param({"_manifest.json": "{}"}, None, kinds.Prepared, id="dataset"),
        pytest.param({"a/1.png": "", "b/1.png": ""}, None, kinds.ImageSource, id="folders"),
        pytest.param({"a/1.png": "", "notes.parquet": NUMBERS}, None, kinds.ImageSource, id="stray-parquet"),
        pytest.param({"0.parquet": IMAGES}, None, kinds.ImageParquet, id="images"),
        pytest.param({"0.parquet": IMAGES}, ["image"], kinds.ImageParquet, id="named-images"),
        pytest.param({"0.parquet": IMAGES}, ["path"], kinds.ImageParquet, id="named-paths"),
        pytest.param({"0.parquet": NUMBERS}, ["x"], kinds.NumberParquet, id="one-number"),
        pytest.param({"0.parquet": NUMBERS}, ["x", "y"], kinds.NumberParquet, id="numbers"),
        pytest.param({"year=2024/0.parquet": NUMBERS}, ["year"], kinds.NumberParquet, id="partition"),
        pytest.param({"0.parquet": parquet({"features": [[1.0]]})}, None, kinds.NumberParquet, id="features"),
    ],
)
def test_a_path_is_classified_by_what_it_holds(files, features, expected, tmp_path):
    assert type(kinds.classify(saved(tmp_path / "data", files), features)) is expected


def test_a_feature_that_is_no_column_is_refused_with_those_that_are(tmp_path):
    with pytest.raises(UsageError, match=r"has no column 'z'.* It has: x, y, label"):
        kinds.classify(saved(tmp_path, {"0.parquet": NUMBERS}), ["z"])


def test_a_hudi_table_of_numbers_is_refused_with_the_line_to_type(tmp_path):
    table = saved(tmp_path, {".hoodie/hoodie.properties": "", "0.parquet": NUMBERS})
    with pytest.raises(UsageError, match=r'spark\.read\.format\("hudi"\)'):
        kinds.classify(table, ["x"])


def test_a_copy_of_named_columns_has_the_name_that_the_first_release_gave_it(tmp_path):
    key = rb"('/caf\xe9', Columns(features=['photo'], label='esp\xe8ce'))"
    copy = place_of_copy(locate("/café"), ["photo"], "espèce", RunFolder(locate(tmp_path)))
    assert copy.name == f"images-{hashlib.sha256(key).hexdigest()[:16]}"
