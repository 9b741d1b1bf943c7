import subprocess
import sys
import tempfile

import psutil
import pytest

from sparkdl_sync.cluster.launch.vitals import Vitals
from tests.support import wait_until

WORKER = """
import sys, threading, time
from sparkdl_sync.cluster.launch.vitals import offer_stack

def help_out():
    while True:
        time.sleep(0.001)

def train():
    print(flush=True)
    while True:
        sum(range(1000))

offer_stack(int(sys.argv[1]))
for _ in range(30):
    threading.Thread(target=help_out, daemon=True).start()
train()
"""


@pytest.mark.parametrize("attempt", range(5))
def test_a_frozen_worker_gives_the_stack_of_its_main_thread_whichever_thread_wakes_first(attempt):
    with tempfile.TemporaryFile() as stacks:
        words = [sys.executable, "-c", WORKER, str(stacks.fileno())]
        with subprocess.Popen(words, pass_fds=[stacks.fileno()], stdout=subprocess.PIPE) as worker:
            try:
                worker.stdout.readline()
                process = psutil.Process(worker.pid)
                process.suspend()
                wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
                stack = Vitals(worker.pid, stacks).stack()
            finally:
                worker.kill()
    assert [line.split()[-1] for line in stack.splitlines()] == ["train", "<module>"]
