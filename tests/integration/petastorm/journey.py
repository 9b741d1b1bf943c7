"""Run by the second environment's Python: stock Petastorm, pyarrow 14 and Spark 3.5. It prints what it saw."""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyspark
from petastorm import codecs, make_reader
from petastorm.etl.dataset_metadata import materialize_dataset
from petastorm.pytorch import DataLoader
from petastorm.unischema import Unischema, UnischemaField, dict_to_spark_row
from PIL import Image
from pyspark.sql import SparkSession
from pyspark.sql.types import StringType

import sparkdl_sync as sds

source, ours, odd, out = map(Path, sys.argv[1:5])
settings = json.loads(sys.argv[5]) | {"device": "cpu"}
spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()


def rows_of(reader):
    with reader:
        return sorted([str(row.id), int(row.label), hashlib.md5(row.image.tobytes()).hexdigest()] for row in reader)


def written_by_petastorm(name, codec):
    fields = [
        UnischemaField("photo", np.uint8, (16, 16, 3), codec, False),
        UnischemaField("extra", np.float32, (4,), codecs.NdarrayCodec(), False),
        UnischemaField("label", np.str_, (), codecs.ScalarCodec(StringType()), False),
    ]
    schema, files = Unischema("Stock", fields), sorted(source.glob("train/*/*"))
    rows = [
        {"photo": np.asarray(Image.open(f)), "extra": np.ones(4, np.float32), "label": f.parent.name} for f in files
    ]
    with materialize_dataset(spark, (out / name).as_uri(), schema, 1):
        frame = spark.createDataFrame([dict_to_spark_row(schema, row) for row in rows], schema.as_spark_schema())
        frame.write.parquet((out / name).as_uri())
    return out / name


seen = {"versions": [pyarrow.__version__, pyspark.__version__]}
seen["stock reader"] = rows_of(make_reader((ours / "train").as_uri()))
with DataLoader(make_reader((ours / "train").as_uri()), batch_size=50) as loader:
    seen["batches"] = [list(batch["image"].shape) for batch in loader]
with DataLoader(make_reader((odd / "train").as_uri()), batch_size=1) as loader:
    seen["odd"] = {
        b["id"][0]: [str(b["image"].dtype), *b["image"].shape[1:], b["image"].double().mean().item()] for b in loader
    }

prepared = sds.prepare(source, out / "materialized", writer="petastorm")
seen["its writer"] = rows_of(sds.petastorm_reader(prepared, "train"))
sds.fit("small-images", data=ours, run=out / "run", workers=2, **settings)
written_by_petastorm("ndarray", codecs.NdarrayCodec())
written_by_petastorm("compressed", codecs.CompressedNdarrayCodec())
run = sds.fit(
    "small-images",
    data=written_by_petastorm("png", codecs.CompressedImageCodec("png")),
    run=out / "png-run",
    workers=1,
    **settings,
)
seen["trained on stock"] = [run.classes, run.metrics]

columns = ["id / 4 AS size", "if(id = 3, null, id % 2) AS shop_id", "array(id, 1) AS pair", "'a' AS `a b`"]
table = spark.range(0, 8, 1, 1).selectExpr(*columns, "string(id % 2) AS label")
run = sds.fit("tabular", data=table, val_data=table, run=out / "table-run", workers=1, epochs=1, device="cpu")
with make_reader((next((out / "table-run" / ".data").iterdir()) / "train").as_uri()) as reader:
    seen["typed"] = sorted(
        [row.size, str(row.shop_id), row.pair.tolist(), row.feature_0, int(row.label)] for row in reader
    )
seen["typed scored"] = run.transform(table).where("error IS NULL").count()

for first in (0, 50):
    spark.range(first, first + 300).selectExpr("id AS n", "id % 2 AS y").write.mode("overwrite").parquet(
        str(out / "rows")
    )
    grown = sds.prepare(out / "rows", out / "grown", features=["n"], label="y", update=True)
seen["updated"] = []
for split in grown.splits:
    with make_reader((out / "grown" / split).as_uri()) as reader:
        seen["updated"] += [int(row.n) for row in reader]
(out / "seen.json").write_text(json.dumps(seen))
