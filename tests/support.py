"""Runs the product the ways that tests need: without Spark, and as a user's command."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

import sparkdl_sync as sds
from deploy import sparkless
from deploy.sparkless import in_this_process, write_dataset  # noqa: F401
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.storage import locate
from tests.forking import ForkedLauncher

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
SYSTEM_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# For a run that a test ends when it has seen enough. An epoch is 27 micro-batches in 9 steps.
ENDLESS = {
    "exact": True,
    "device": "cpu",
    "epochs": 100_000,
    "batch_size": 24,
    "micro_batch": 8,
    "checkpoint.every_steps": 7,
}


def plain_processes(request):
    """Give a gang of processes on this machine that start quickly. This function is a `GangSource`."""
    return contextlib.nullcontext(ForkedLauncher(request.workers or 1, request.device))


def train_locally(*arguments, gangs=plain_processes, **settings):
    """Train as `sparkless.train_locally` does, on workers that start quickly."""
    return sparkless.train_locally(*arguments, gangs=gangs, **settings)


def assert_finishes_like_an_undisturbed_run(data, run, settings, local_data, folder):
    """Take a stopped run three steps further, and compare it with one that one worker trains in `folder`."""
    settings = settings | {"device": "cpu", "max_steps": status_of(run)["step"] + 3}
    train_locally(data, run, 1, **settings)
    undisturbed = train_locally(local_data, folder, 1, **settings)
    assert weights_of(run) == weights_of(undisturbed)
    assert sds.load(str(run)).history.equals(undisturbed.history)


def call_in_workers(workers, function, argument=None, on_message=print, **options):
    """Call `function(argument, placement, send)` in a gang on CPUs, and give the results by rank."""
    return run_gang(ForkedLauncher(workers, "cpu"), sparkless.Call(function, argument), on_message, **options)


def shared_data(name):
    folder = ROOT.parent / "shared" / "data" / name
    if not folder.exists():
        _missing(f"the public test files are not beside the checkout, in ../shared/data/{name}")
    return folder


def require(*programs, root=False):
    """What a developer's machine may lack. In CI it must be there."""
    missing = [name for name in programs if not shutil.which(name, path=SYSTEM_PATH)]
    missing += ["root's rights"] if root and os.geteuid() else []
    if missing:
        _missing(f"needs {', '.join(missing)}; see .ci/run")


def _missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def manifest_of(dataset):
    return json.loads((dataset / "_manifest.json").read_text())


def stored_rows(dataset, split):
    return [row for file in sorted((dataset / split).glob("*.parquet")) for row in pq.read_table(file).to_pylist()]


def words_of(settings):
    return [f"{name}={value}" for name, value in settings.items()]


def weights_of(run):
    """Give their digest, because pytest would take hours to show how two files differ."""
    return (locate(run) / "model" / "model.safetensors").sha256()


def write_checkpoint(checkpoints, step, content, values, keep):
    digest = checkpoints.tensors_file(step).write_pieces(lambda: [content])
    return checkpoints.commit(step, [digest], values, keep)


def copied(folder, location):
    def copy(file):
        (location / str(file.relative_to(folder))).write(file.read_bytes())

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(copy, filter(Path.is_file, folder.rglob("*"))))
    return location


def run_with(python, script, *arguments, cwd=None, **variables):
    """Run a script in one of the other environments, and give the JSON on its last line."""
    variables = user_environment(PYSPARK_PYTHON=str(python), **variables)
    done = subprocess.run(
        [python, script, *map(str, arguments)], env=variables, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout.splitlines()[-1])


def spark_home_of(python):
    return next(Path(python).parents[1].glob("lib/*/site-packages/pyspark"))


def seen_by_shuffling_job(output):
    """Give what shuffling_job.py has printed, once its shuffle is known to be whole."""
    (line,) = (line for line in output.splitlines() if line.startswith("seen "))
    seen = json.loads(line.removeprefix("seen "))
    assert seen["size"] == 64 * 100_000
    return seen


def user_environment(**extra):
    """As in a shell where the environment is activated, with Spark kept on loopback."""
    return os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "SPARK_LOCAL_IP": "127.0.0.1"} | extra


def command(*words, program="sparkdl-sync", env=None, cwd=None):
    line = [str(BIN / program), *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, env=env or user_environment(), cwd=cwd, check=False)


def answers(address):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the awaited condition never held"
        time.sleep(0.05)
    return result


def status_of(run):
    file = locate(run) / "status.json"
    return json.loads(file.read()) if file.exists() else {}


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
