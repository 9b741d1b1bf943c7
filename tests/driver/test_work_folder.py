import signal
import subprocess
import sys

import pytest

from sparkdl_sync.driver import work_folder
from sparkdl_sync.errors import RunBusyError
from sparkdl_sync.storage import locate
from tests.strangers import put

WRITER = """
import sys
from sparkdl_sync.driver import work_folder
from sparkdl_sync.storage import locate

with work_folder.beside(locate(sys.argv[1])) as work:
    (work / work_folder.MADE / "weights").write(b"half")
    print(flush=True)
    sys.stdin.read()
"""


def test_a_live_writers_work_is_left_alone_and_a_killed_ones_is_cleared(tmp_path):
    out = locate(tmp_path / "model")
    half = tmp_path / ".model.partial" / "out" / "weights"
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, out.path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as live:
        live.stdout.readline()
        with pytest.raises(RunBusyError, match="Another command is writing"), work_folder.beside(out):
            pass
        assert half.read_bytes() == b"half"
        live.send_signal(signal.SIGKILL)
    put(tmp_path, ".model.0123abcd.partial", ".other.0123abcd.partial")
    with work_folder.beside(out):
        assert not half.exists()
    assert [entry.name for entry in tmp_path.iterdir()] == [".other.0123abcd.partial"]
