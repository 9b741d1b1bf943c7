"""Workers read the rows that the driver recorded, or none."""

import hashlib
import json
import os
import shutil
from unittest import mock

import pyarrow.parquet as pq
import pytest
import torch

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.dataset import integrity
from sparkdl_sync.dataset.opening import open_dataset
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.driver.training import train
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.storage import locate
from tests import inline
from tests.images import class_folders, encoded, pixels
from tests.layouts import parquet, saved
from tests.support import manifest_of, write_dataset
from tests.tables import write_table

IMAGES = [encoded(pixels(number), "BMP") for number in range(20)]
LABELS = [0, 1] * 10
UNCOMPRESSED = {"compression": "none"}


def plain_parquet(folder, *, swapped=False):
    """Swapping gives every image the other label, and leaves the files' sizes as they were."""
    columns = {"image": IMAGES[::-1] if swapped else IMAGES, "label": LABELS}
    content = parquet(columns, compression="none", row_group_size=10)
    return saved(folder, {"train.parquet": content, "val.parquet": content})


def prepared_images(folder, *, swapped=False):
    return write_dataset(plain_parquet(folder.with_name("source"), swapped=swapped), folder)


def table_of_numbers(folder, *, swapped=False):
    """It is not compressed, so that swapping leaves the files' sizes as they were."""
    labels = torch.tensor(LABELS[::-1] if swapped else LABELS)
    writer = pq.ParquetWriter
    with mock.patch.object(pq, "ParquetWriter", lambda *given, **options: writer(*given, **options | UNCOMPRESSED)):
        return write_table(folder.with_name("copies"), torch.arange(20.0)[:, None], labels).rename(folder)


def as_first_released(write):
    """The first release's manifests have no digests of rows."""

    def write_without_digests(folder, *, swapped=False):
        manifest = manifest_of(write(folder, swapped=swapped))
        for split in manifest["splits"].values():
            for file in split["files"]:
                del file["rows_digest"]
        (folder / "_manifest.json").write_text(json.dumps(manifest))
        return folder

    return write_without_digests


WRITERS = {
    "images": prepared_images,
    "table": table_of_numbers,
    "parquet": plain_parquet,
    "released-images": as_first_released(prepared_images),
    "released-table": as_first_released(table_of_numbers),
}


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(integrity, "SMALL_BYTES", 0)


def reader_of(root, manifest):
    """Make the reader that each attempt's workers make from what the driver opened."""
    return SplitReader(root, manifest, "train", ["image" if manifest.schema.image else "x", "label"])


def labels_from(reader, rows=range(20)):
    return reader.rows_at(rows)["label"].to_pylist()


def touch(folder):
    for file in folder.rglob("*.parquet"):
        os.utime(file, (1, 1))


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("kind", WRITERS)
def test_a_dataset_that_is_replaced_after_it_was_opened_is_not_read(kind, tmp_path):
    dataset = WRITERS[kind](tmp_path / "data")
    touch(dataset)
    opened = open_dataset(locate(dataset))
    assert sorted(labels_from(reader_of(*opened))) == sorted(LABELS)
    sizes = {file: file.stat().st_size for file in dataset.rglob("*.parquet") if "_versions" not in file.parts}
    shutil.rmtree(dataset)
    WRITERS[kind](dataset, swapped=True)
    assert {file: file.stat().st_size for file in sizes} == sizes, "the sizes alone would show the change"
    with pytest.raises(SparkdlError, match=r"\.parquet has changed"):
        labels_from(reader_of(*opened))


@pytest.mark.parametrize("kind", ["images", "table", "parquet", "released-images"])
def test_a_file_with_a_new_time_and_the_same_rows_is_read(kind, tmp_path):
    opened = open_dataset(locate(WRITERS[kind](tmp_path / "data")))
    touch(tmp_path / "data")
    assert sorted(labels_from(reader_of(*opened))) == sorted(LABELS)


@pytest.mark.usefixtures("any_size")
def test_a_file_that_is_replaced_during_a_read_is_not_used(tmp_path, monkeypatch):
    touch(plain_parquet(tmp_path))
    reader = reader_of(*open_dataset(locate(tmp_path)))
    assert labels_from(reader, range(10)) == LABELS[:10]
    read = pq.ParquetFile.read_row_group

    def replace_and_read(*arguments, **options):
        plain_parquet(tmp_path, swapped=True)
        return read(*arguments, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", replace_and_read)
    with pytest.raises(SparkdlError, match=r"train\.parquet has changed"):
        labels_from(reader, range(10, 20))


@pytest.mark.usefixtures("any_size")
def test_the_fingerprint_of_plain_parquet_follows_its_images_and_not_its_place_or_time(tmp_path):
    first = plain_parquet(tmp_path / "first")
    copy = plain_parquet(tmp_path / "copy")
    touch(copy)
    other = plain_parquet(tmp_path / "other", swapped=True)
    first, copy, other = (open_dataset(locate(folder))[1] for folder in (first, copy, other))
    assert first.fingerprint == copy.fingerprint != other.fingerprint


def test_plain_parquet_also_has_the_fingerprint_that_the_first_release_recorded(tmp_path):
    groups = []
    for split in ("train", "val"):
        file = plain_parquet(tmp_path) / f"{split}.parquet"
        for number in range(2):
            unpacked = pq.read_metadata(file).row_group(number).total_byte_size
            groups.append([file.name, file.stat().st_size, unpacked, ["0", "1"] * 5, [split] * 10])
    recorded = hashlib.sha256(json.dumps([["image", "label"], groups]).encode()).hexdigest()
    assert open_dataset(locate(tmp_path))[1].former_fingerprint == recorded


def test_a_dataset_that_is_replaced_while_the_gang_starts_trains_nothing(tmp_path):
    source = class_folders(tmp_path / "source", {"ant": 10, "bee": 10})
    dataset = write_dataset(source, tmp_path / "data")

    def swap_labels_and_start(request):
        (source / "ant").rename(source / "cat")
        write_dataset(source, dataset)
        return inline.in_this_process(request)

    config = resolve("small-images", {"device": "cpu", "epochs": 1, "batch_size": 8, "micro_batch": 8})
    with pytest.raises(SparkdlError, match=r"has changed.*Put the dataset back"):
        train(config, locate(dataset), locate(tmp_path / "run"), 1, swap_labels_and_start)
    status = json.loads((tmp_path / "run/status.json").read_text())
    assert (status["state"], status["step"], status["attempts"]) == ("failed", 0, 1)
