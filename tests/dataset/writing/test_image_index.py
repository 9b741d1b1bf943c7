import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_sync.dataset.writing import image_index


def test_a_long_index_has_every_entry_in_order_in_small_groups():
    rows = 70_000
    entries = (image_index.Entry(f"{number}.jpg", number, 0, "ab", "cat", "train", "") for number in range(rows))
    file = pq.ParquetFile(pa.BufferReader(image_index.encoded(entries)))
    assert file.read()["size"].to_pylist() == list(range(rows))
    assert file.metadata.row_group(0).num_rows < rows / 2
