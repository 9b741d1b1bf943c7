import json
import subprocess

from tests.support import ROOT, status_of, weights_of, words_of

SCRIPT = """
import json, os, sys
import sparkdl_sync as sds
from pyspark import SparkContext

def look():
    import torch
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    return total.item(), os.environ["GLOO_SOCKET_IFNAME"], int(os.environ["MASTER_PORT"])

def attempt(settings, workers=2):
    for name, value in settings.items():
        context._conf.set(f"spark.sparkdl.{name}", value)
    try:
        return sds.run(look, workers=workers, backend="torch")
    except sds.UsageError as error:
        return str(error)

context = SparkContext()
seen = {
    "chosen": attempt({"interface": "ib*,data*", "ports": "41000-41009"}),
    "decoy": attempt({"interface": "decoy0"}),
    "absent": attempt({"interface": "ib0"}),
    "too many": attempt({"waitSeconds": "1"}, workers=3),
}
json.dump(seen, open(sys.argv[1], "w"))
"""


def spark_submit(hosts, *words):
    done = subprocess.run(**hosts.spark_submit(*words), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_horovod_trains_across_hosts_past_their_decoy_interfaces(hosts, dataset, exact_settings, exact_run, tmp_path):
    where = ["--data", dataset, "--run", tmp_path, "--workers", 2]
    spark_submit(hosts, ROOT / "jobs" / "train.py", "small-images", *where, *words_of(exact_settings))
    status = status_of(tmp_path)
    assert status["backend"] == "horovod"
    assert status["traffic"] == {"spark": "clear", "rendezvous": "encrypted", "gradients": "encrypted"}
    assert {worker["host"] for worker in status["workers"]} == {"10.7.0.2", "10.7.0.3"}
    assert weights_of(tmp_path) == weights_of(exact_run)


def test_the_interface_and_ports_can_be_set_and_what_cannot_work_is_named(hosts, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    spark_submit(hosts, tmp_path / "script.py", tmp_path / "seen.json")
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["chosen"] == [[2, "data0", 41000]] * 2
    assert "Workers cannot reach each other" in seen["decoy"]
    assert "spark.sparkdl.interface to one of: lo, decoy0" in seen["absent"]
    assert "Gave up after 1 s: 2 of 3 task slots are ready" in seen["too many"]
