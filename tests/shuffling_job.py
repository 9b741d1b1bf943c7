"""A driver that gets its Spark as our commands do, shuffles some megabytes, and prints what a stranger finds."""

import json
import os
import sys

import psutil

from sparkdl_sync.cluster.spark.session import settings_of, spark_context
from tests.spark_ports import answers_of

with spark_context(*sys.argv[1:]) as context:
    rows = context.parallelize(range(64), 4).map(lambda number: (number % 4, os.urandom(100_000)))
    size = sum(len(row) for _, row in rows.partitionBy(4).collect())
    driver = psutil.Process(context._jvm.java.lang.ProcessHandle.current().pid())
    seen = {
        "size": size,
        "version": context.version,
        "answers": sorted(answers_of(driver)),
        "command": " ".join(driver.cmdline()),
        "settings": settings_of(context),
    }
print("seen", json.dumps(seen))
