"""What the training process learns when the loader's processes, or their store, fail."""

import contextlib
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sparkdl_sync.dataset.loading.processes.client import LoaderProcesses
from sparkdl_sync.errors import SparkdlError, WorkerLostError
from sparkdl_sync.storage import retries
from tests.dataset.loading.rings import passes_over
from tests.support import ROOT, has_ended, wait_until


@pytest.fixture
def processes():
    with contextlib.closing(LoaderProcesses(1)) as processes:
        yield processes


def test_a_read_that_fails_is_reported_in_the_training_process_at_every_pass(dataset, processes, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    batches = passes_over(processes, copy)
    file = copy / "train/part-00001.parquet"
    file.write_bytes(bytes(file.stat().st_size))
    for _ in range(2):
        with pytest.raises(SparkdlError, match=r"Cannot read row group \d+ of .*part-00001\.parquet"):
            list(batches())


def test_a_failing_store_is_waited_for_and_the_watchdog_hears_of_it(dataset, processes, tmp_path):
    outage = tmp_path / "outage"
    outage.touch()

    def hear_and_recover():
        try:
            return wait_until(lambda: retries.awaited(0.5), 60)
        finally:
            outage.unlink()

    with ThreadPoolExecutor(1) as pool:
        heard = pool.submit(hear_and_recover)
        batches = passes_over(processes, dataset, outage=outage)
        assert sum(len(rows["label"]) for _, _, rows in batches()) == 211
    assert f"Waiting for {dataset}/train/" in heard.result()
    assert retries.awaited(0) is None


def test_a_decoder_that_crashes_is_named_and_may_be_the_jobs_fault(dataset, processes):
    batches = passes_over(processes, dataset)()
    next(batches)
    psutil.Process(processes._server.pid).children()[0].send_signal(signal.SIGABRT)
    with pytest.raises(WorkerLostError, match=r"A decoding process of the loader was killed \(Abort") as lost:
        list(batches)
    assert lost.value.crashed


def test_a_reading_process_that_is_killed_is_named_and_is_not_the_jobs_fault(dataset, processes):
    batches = passes_over(processes, dataset)
    processes._server.kill()
    with pytest.raises(WorkerLostError, match=r"The reading process of the loader was killed \(Kill") as lost:
        next(batches())
    assert not lost.value.crashed


WORKER = """
import sys
from sparkdl_sync.dataset.loading.processes.client import LoaderProcesses
from tests.dataset.loading.rings import passes_over
batches = passes_over(LoaderProcesses(2), sys.argv[1])
list(batches())
print(flush=True)
input()
"""


def test_no_process_outlives_a_killed_worker_even_if_it_is_frozen(dataset):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WORKER, dataset], cwd=ROOT, **pipes) as worker:
        worker.stdout.readline()
        started = psutil.Process(worker.pid).children(recursive=True)
        for process in started:
            process.suspend()
        worker.kill()
    assert len(started) == 3
    wait_until(lambda: all(has_ended(process.pid) for process in started), 10)
