import subprocess
import sys

import pytest

from sparkdl_sync.cluster.launch import failures
from sparkdl_sync.cluster.launch.control import Raised
from sparkdl_sync.errors import WorkerLostError
from sparkdl_sync.runs.messages import Notice
from tests.engine.comm.workers import die_between_sums
from tests.support import ROOT, SYSTEM_PATH, call_in_workers, require

SCRIPT = """
from deploy.sparkless import Call
from tests.engine.comm.workers import sums
from sparkdl_sync.cluster.launch.gang import run_gang
from deploy.local_launcher import LocalLauncher
assert run_gang(LocalLauncher(3, "cpu"), Call(sums, "auto"), id) == [(True, "ThreePhase")] * 3
"""


def test_three_workers_sum_any_tensor_where_dev_shm_has_next_to_no_room():
    require("unshare", "mount", root=True)
    line = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o size=64k tmpfs /dev/shm; exec "$@"', "sh"]
    subprocess.run([*line, sys.executable, "-c", SCRIPT], cwd=ROOT, env={"PATH": SYSTEM_PATH}, check=True)


def test_a_killed_peer_ends_the_others_sum_at_once_and_is_named_as_the_cause():
    events = []
    with pytest.raises(WorkerLostError, match=r"Worker 0 .* was killed by SIGKILL"):
        call_in_workers(2, die_between_sums, 0, events.append)
    (survivor,) = [event.text for event in events if isinstance(event, Notice)]
    assert failures.is_consequence(Raised(1, survivor, survivor, survivor))
