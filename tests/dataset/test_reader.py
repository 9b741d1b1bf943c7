import shutil

import pyarrow.parquet as pq
import pytest

from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.schedule.order import EpochOrder, evaluation_share
from sparkdl_sync.schedule.steps import Geometry
from sparkdl_sync.storage import locate
from tests.support import stored_rows


@pytest.mark.parametrize("budget", [0, 20_000, 10**9])
def test_windows_give_the_stored_rows_within_the_budget_reading_each_group_about_once(dataset, budget, monkeypatch):
    manifest = read_manifest(locate(dataset))
    split, expected = manifest.splits["train"], stored_rows(dataset, "train")
    reads, read = [], pq.ParquetFile.read_row_group
    monkeypatch.setattr(pq.ParquetFile, "read_row_group", lambda *a, **k: reads.append(1) or read(*a, **k))
    geometry = Geometry(split.rows, 8, 16, 2)
    order = EpochOrder(geometry, split.group_rows, 0, 0, whole=False)
    reader = SplitReader(locate(dataset), manifest, "train", ["image", "label"], budget)
    for batch in map(order.micro_batch, range(geometry.micro_batches)):
        rows = reader.rows(batch)
        assert rows["image"] == [expected[number]["image"] for number in batch.samples]
        assert rows["label"].to_pylist() == [expected[number]["label"] for number in batch.samples]
        assert reader.memory_bytes <= min(budget, sum(split.group_bytes) / 2)
    assert 16 < len(split.group_rows) <= len(reads) <= len(split.group_rows) + 1


@pytest.mark.parametrize("share", [0, 0.5, 2])
def test_the_disk_cache_spares_as_many_later_reads_as_its_budget_holds(dataset, share, monkeypatch):
    manifest = read_manifest(locate(dataset))
    split, expected = manifest.splits["train"], stored_rows(dataset, "train")
    reads, read = [], pq.ParquetFile.read_row_group
    monkeypatch.setattr(pq.ParquetFile, "read_row_group", lambda *a, **k: reads.append(1) or read(*a, **k))
    reader = SplitReader(locate(dataset), manifest, "train", ["image"], 10**9, int(share * sum(split.group_bytes)))
    for _ in range(2):
        reads.clear()
        images = [raw for batch in evaluation_share(split.group_rows, 8, 0, 1) for raw in reader.rows(batch)["image"]]
        assert images == [row["image"] for row in expected]
    assert len(reads) == pytest.approx(max(0, 1 - share) * len(split.group_rows), abs=2)


def test_a_flipped_bit_is_reported_with_its_file(dataset, tmp_path):
    file = shutil.copytree(dataset, tmp_path / "copy") / "val" / "part-00000.parquet"
    data = bytearray(file.read_bytes())
    data[2000] ^= 1
    file.write_bytes(data)
    manifest = read_manifest(locate(dataset))
    reader = SplitReader(locate(tmp_path / "copy"), manifest, "val", ["image"])
    with pytest.raises(SparkdlError, match=r"part-00000\.parquet.*checksum"):
        reader.rows(next(evaluation_share(manifest.splits["val"].group_rows, 8, 0, 1)))
