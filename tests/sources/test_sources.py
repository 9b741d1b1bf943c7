import gzip
import io
import os
import struct

import numpy as np
import pytest
from PIL import Image

from sparkdl_sync.errors import UsageError
from tests.images import class_folders
from tests.layouts import found_in
from tests.support import stored_rows, write_dataset


def labels_by_split(root):
    return {split: sorted(entry.label for entry in entries) for split, entries in found_in(root).splits.items()}


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["a", "b/deep/er"], {"train": ["a", "b"]}),
        (["bus", "train"], {"train": ["bus", "train"]}),
        (["train/a", "train/b"], {"train": ["a", "b"]}),
        (["Train/a", "Validation/b"], {"train": ["a"], "val": ["b"]}),
        (["train/a", "test/b"], {"train": ["a"], "test": ["b"]}),
        (["wrapper/of/it/a", "wrapper/of/it/b"], {"train": ["a", "b"]}),
        (["train/caf\xe9", "val/cafe\u0301"], {"train": ["caf\xe9"], "val": ["caf\xe9"]}),
        (["train/a", "valid/b", "test/c"], {"train": ["a"], "val": ["b"], "test": ["c"]}),
        (["train/a", "test"], {"train": ["a"]}),
        (["a", ".ipynb_checkpoints", "__MACOSX/a", "a/.thumbnails"], {"train": ["a"]}),
    ],
)
def test_folder_layouts(folders, expected, tmp_path):
    assert labels_by_split(class_folders(tmp_path, dict.fromkeys(folders, 1))) == expected


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/a", "val"], "no labels"),
        (["train", "val"], "train/CLASS/IMAGE"),
        (["val/a"], "no train folder"),
        (["train/a", "val/a", "valid/a"], "both val splits"),
        (["."], "no class folders"),
        (["a" + "/d" * 40], "nested"),
    ],
)
def test_a_layout_that_would_give_wrong_labels_is_refused(folders, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        found_in(class_folders(tmp_path, dict.fromkeys(folders, 1)))


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = class_folders(tmp_path / "source", {"a": 1})
    (root / "b").symlink_to(class_folders(tmp_path / "elsewhere", {"x": 2}) / "x")
    (root / "a" / "self").symlink_to(root / "a")
    (root / "a" / "up").symlink_to(root)
    assert labels_by_split(root) == {"train": ["a", "b", "b"]}


def test_odd_names_are_kept_and_a_class_missing_from_one_split_shifts_no_label(tmp_path):
    root = class_folders(tmp_path / "source", {"train/a": 1, "train/b é%20#": 1, "val/b é%20#": 1})
    (root / "train/a/000.png").rename(root / "train/a" / os.fsdecode(b"caf\xe9.PNG"))
    dataset = write_dataset(root, tmp_path / "data")
    rows = {row["id"]: row["label"] for split in ("train", "val") for row in stored_rows(dataset, split)}
    assert rows == {"train/a/caf\\xe9.PNG": 0, "train/b é%20#/000.png": 1, "val/b é%20#/000.png": 1}


def write_idx(root, zipped=True, count=13):
    images = np.random.default_rng(0).integers(0, 256, (count, 5, 7), dtype=np.uint8)
    for split in ("train", "t10k"):
        for name, data in [
            ("images-idx3", struct.pack(">4I", 0x803, count, 5, 7) + images.tobytes()),
            ("labels-idx1", struct.pack(">2I", 0x801, count) + bytes(range(count))),
        ]:
            (root / f"{split}-{name}-ubyte{'.gz' * zipped}").write_bytes(gzip.compress(data) if zipped else data)
    return images


@pytest.mark.parametrize("zipped", [False, True])
def test_idx_files_keep_their_pixels_and_label_values(zipped, tmp_path):
    images = write_idx(tmp_path, zipped)
    rows = stored_rows(write_dataset(tmp_path, tmp_path.with_suffix(".data")), "val")
    assert sorted(row["label"] for row in rows) == list(range(13))
    for row in rows:
        assert row["id"].endswith(f"#{row['label']}")
        assert (np.asarray(Image.open(io.BytesIO(row["image"]))) == images[row["label"]]).all()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("train-images-idx3-ubyte", lambda data: data[:-1], "cut short"),
        ("train-images-idx3-ubyte", lambda data: b"<html>" * 9, "not an IDX file"),
        ("train-images-idx3-ubyte", lambda data: data[:4] + b"\xff" * 12, "limits"),
        ("train-labels-idx1-ubyte", lambda data: data[:7] + b"\x02" + data[8:], "13 images, but there are 2"),
    ],
)
def test_damaged_idx_files_are_named(name, change, message, tmp_path):
    write_idx(tmp_path, zipped=False)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(UsageError, match=message):
        found_in(tmp_path)
