"""A notebook under dynamic allocation, from no executors. It prints what it saw.

It is given a dataset, a folder for runs, the settings of an exact run, and "yarn" or "local-cluster".
"""

import json
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

import psutil
from pyspark.sql import SparkSession

import sparkdl_sync as sds
from sparkdl_sync.cluster.spark.private import executors_now
from tests.support import status_of, wait_until

dataset, runs, settings, master, *more = sys.argv[1:]
seen = {}


def on_local_cluster():
    script = Path(tempfile.mkdtemp()) / "discover.sh"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["GPU-'$$'"]}'\n""")
    script.chmod(0o755)
    conf = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.executorIdleTimeout": "1s",
        "spark.worker.resource.gpu.amount": "1",
        "spark.worker.resource.gpu.discoveryScript": str(script),
        "spark.sparkdl.standInGpus": "true",
        "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "spark.speculation": "true",
        "spark.speculation.task.duration.threshold": "1s",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "OFF",
    }
    return SparkSession.builder.master("local-cluster[3,1,1024]").config(map=conf).getOrCreate()


def kill_an_executor(run):
    status = wait_until(lambda: (now := status_of(run)).get("step", 0) > 3 and len(now["workers"]) == 2 and now, 300)
    seen["gpus"] = [worker["gpu"] for worker in status["workers"]]
    parents = psutil.Process(status["workers"][1]["pid"]).parents()
    os.kill(next(parent for parent in parents if parent.name() == "java").pid, signal.SIGKILL)


def extra_package():
    import cowsay

    return cowsay.__file__


if master == "yarn":
    spark = sds.session(queue="training", requirements=more[0])
    seen["same"] = sds.session(queue="training", requirements=more[0]) is spark
    seen["private"] = spark.sparkContext.getConf().get("spark.network.crypto.enabled")
else:
    spark = on_local_cluster()
seen["before"] = len(executors_now(spark.sparkContext))
threading.Thread(target=kill_an_executor, args=[f"{runs}/run"], daemon=True).start()
run = sds.fit("small-images", data=dataset, run=f"{runs}/run", workers=2, gpus_per_worker=1, **json.loads(settings))
seen["attempts"] = run.status["attempts"]
wait_until(lambda: not executors_now(spark.sparkContext), 30)
if master == "yarn":
    seen["package"] = [extra_package(), *sds.run(extra_package, workers=1)]
else:
    seen["ranks"] = sds.run(lambda: os.environ["RANK"], workers=2)
seen["jobs"] = list(spark.sparkContext.statusTracker().getActiveJobsIds())
spark.stop()
print(json.dumps(seen))
