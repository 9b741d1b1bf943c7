import json
from collections import Counter

import pytest

import sparkdl_sync as sds
from tests.images import class_folders
from tests.support import command, stored_rows

pytestmark = pytest.mark.usefixtures("spark")


def test_rows_are_the_original_bytes_shuffled_and_spark_reads_them(spark, source, tmp_path):
    data = sds.prepare(source, tmp_path / "data")
    assert (data.splits, data.classes, data.skipped) == ({"train": 211, "val": 53}, ["ant", "bee", "cat"], 0)
    rows = stored_rows(tmp_path / "data", "train")
    assert sum(len(row["image"]) for row in rows) > 100 * 1024
    assert sorted(row["id"] for row in rows) == sorted(str(f.relative_to(source)) for f in source.glob("train/*/*"))
    for row in rows:
        assert row["image"] == (source / row["id"]).read_bytes()
        assert data.classes[row["label"]] == row["id"].split("/")[1]
    assert {row["label"] for row in rows[:20]} == {0, 1, 2}
    assert spark.read.parquet(f"{data.path}/train").count() == 211


def test_the_source_and_seed_alone_decide_the_rows_and_what_is_held_out(tmp_path):
    source = class_folders(tmp_path / "source", {"a": 50, "b": 20, "c": 2})
    ours, other = sds.prepare(source, tmp_path / "ours", seed=4), sds.prepare(source, tmp_path / "other", seed=5)
    done = command("prepare", source, tmp_path / "again", "--seed", 4, "--master", "local[1]", "--json")
    assert json.loads(done.stdout)["fingerprint"] == ours.fingerprint != other.fingerprint
    assert "WARN" not in done.stderr
    for split in ("train", "val"):
        assert stored_rows(tmp_path / "again", split) == stored_rows(tmp_path / "ours", split)
    held, other_held = ({row["id"] for row in stored_rows(tmp_path / name, "val")} for name in ("ours", "other"))
    assert Counter(name[0] for name in held) == {"a": 5, "b": 2, "c": 1}
    assert held != other_held
    assert not held & {row["id"] for row in stored_rows(tmp_path / "ours", "train")}


def test_unreadable_images_are_listed_and_too_many_leave_the_old_dataset_alone(tmp_path):
    source = class_folders(tmp_path / "source", {"train/a": 8, "train/b": 8, "val/a": 2})
    (source / "train/a/empty.jpg").touch()
    (source / "train/b/gone.jpg").symlink_to("nowhere")
    (source / "train/b/notes.txt").write_text("not an image")
    data = sds.prepare(source, tmp_path / "data")
    assert (data.splits, data.skipped) == ({"train": 16, "val": 2}, 2)
    assert [json.loads(line) for line in (tmp_path / "data/_skipped.jsonl").read_text().splitlines()] == [
        {"id": "train/a/empty.jpg", "reason": "the file is empty"},
        {"id": "train/b/gone.jpg", "reason": "No such file or directory"},
    ]
    before = stored_rows(tmp_path / "data", "train")
    with pytest.raises(sds.UsageError, match="--overwrite"):
        sds.prepare(source, data)
    with pytest.raises(sds.UsageError, match=r"(?s)2 of 20 images.*empty\.jpg.*--max-skipped"):
        sds.prepare(source, data, seed=1, max_skipped=0, overwrite=True)
    assert stored_rows(tmp_path / "data", "train") == before
    assert sds.prepare(source, data, seed=1, overwrite=True).fingerprint != data.fingerprint
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["data", "source"]


def test_bad_input_found_on_an_executor_is_reported_plainly(tmp_path):
    (tmp_path / "source").mkdir()
    for name in ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"):
        (tmp_path / "source" / name).write_bytes(b"\0\0")
    with pytest.raises(sds.UsageError, match=r"^\S+ is cut short"):
        sds.prepare(tmp_path / "source", tmp_path / "data")
