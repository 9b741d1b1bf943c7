import pytest

import sparkdl_sync as sds
from tests import layouts
from tests.layouts import CLASSES, LABELS, saved
from tests.support import stored_rows

ROWS = [(f"{split}/{n}.png", raw, CLASSES[c], split) for split in LABELS for n, raw, c in layouts.rows(split)]


def frame_of(spark, form, folder):
    saved(folder, {name: raw for name, raw, _, _ in ROWS})
    frame = spark.createDataFrame(ROWS, "name string, raw binary, `my label` string, split string")
    if form == "spark's struct":
        images = spark.read.format("image").load([f"{folder}/{split}" for split in LABELS])
        return images.join(frame.drop("raw"), images["image.origin"].endswith(frame["name"])).drop("name")
    image = {
        "bytes": "raw",
        "paths": f"concat('{folder}/', name) AS path",
        "hugging face's struct": "struct(raw AS bytes, name AS path) AS image",
    }[form]
    return frame.selectExpr(image, "`my label`", "split")


@pytest.mark.parametrize("form", ["bytes", "paths", "spark's struct", "hugging face's struct"])
def test_each_form_of_image_column_gives_the_same_pixels_and_labels(spark, form, tmp_path):
    data = sds.prepare(frame_of(spark, form, tmp_path / "images"), tmp_path / "data")
    assert data.classes == CLASSES
    for split, labels in LABELS.items():
        seen = [(sds.decode_image(r["image"]).tobytes(), r["label"]) for r in stored_rows(tmp_path / "data", split)]
        assert sorted(seen) == sorted((layouts.image(split, n).tobytes(), label) for n, label in enumerate(labels))


def test_the_rows_do_not_depend_on_the_frames_partitions(spark, tmp_path):
    frame = frame_of(spark, "bytes", tmp_path / "images").drop("split")
    one, other = (sds.prepare(frame.repartition(parts), tmp_path / str(parts)) for parts in (1, 4))
    assert one.fingerprint == other.fingerprint


def test_a_frame_without_labels_is_refused_by_its_columns(spark, source, tmp_path):
    with pytest.raises(sds.UsageError, match=r"is the label: it has path.*label_column="):
        sds.prepare(spark.read.format("binaryFile").load(f"{source}/val/ant"), tmp_path / "data")
    assert list(tmp_path.iterdir()) == []
