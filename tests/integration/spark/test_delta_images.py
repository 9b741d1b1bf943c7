"""A Delta table of images, given by its path to `predict`."""

import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as f

from sparkdl_sync.driver import prediction, scored_tables
from sparkdl_sync.storage import locate
from tests.table_logs import overwritten_delta_table


@pytest.mark.usefixtures("spark")
def test_predict_scores_only_the_current_rows_of_a_partitioned_table(exact_run, tmp_path, monkeypatch):
    def echo_the_image(frame, *_):
        """Stand in for the model, which each task would take seconds to import."""
        return frame.withColumns({"prediction": f.col("image").cast("string"), "error": f.lit(None).cast("string")})

    monkeypatch.setattr(scored_tables, "scored_on_spark", echo_the_image)
    old = {"image": [b"a", b"b", b"c"], "label": ["ant", "bee", "cat"]}
    current = {"image": [b"d", b"e"], "label": ["ant", "bee"]}
    table = overwritten_delta_table(tmp_path / "table", old, current, partition_by="label")
    prediction.predict(locate(exact_run), locate(table), locate(tmp_path / "out"), None, overwrite=False)
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert sorted((row["prediction"], row["label"]) for row in rows) == [("d", "ant"), ("e", "bee")]
