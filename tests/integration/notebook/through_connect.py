"""Uses the package through a real Spark Connect server, and prints what it saw."""

import json
import sys

from pyspark.sql import SparkSession
from torch import nn

import sparkdl_sync as sds

address, source, trained, out = sys.argv[1:]
spark = SparkSession.builder.remote(f"sc://{address}").getOrCreate()
seen = {"session": type(spark).__module__, "rows": sds.prepare(source, f"{out}/data").splits}

images = sds.load(trained).transform(spark.read.format("binaryFile").load(f"{source}/val/*"))
seen["right"] = images.where("contains(path, concat('/', prediction, '/'))").count()

rows = spark.range(0, 1000, 1, 2).selectExpr("id / 1000 AS x", "3 * id / 1000 + 1 AS label")
options = {"epochs": 30, "learningRate": 0.1, "settings": {"optimizer.weight_decay": 0}, "workers": 2, "runs": out}
estimator = sds.Estimator(lambda: nn.Linear(1, 1), inputCols=["x"], **options)
model = estimator.fit(rows)
seen["workers"] = len(model.run.status["workers"])
seen["worst error"] = model.transform(rows).selectExpr("max(abs(prediction - label))").first()[0]
table = rows.selectExpr("x", "string(int(x * 4)) AS quarter", "x > 0.5 AS label")
run = sds.fit("tabular", data=table, run=f"{out}/table", workers=1, epochs=3)
seen["table right"] = run.transform(table).where("prediction = label").count()
try:
    sds.run(print, workers=3)
except sds.UsageError as error:
    seen["too many"] = str(error)
print(json.dumps(seen))
