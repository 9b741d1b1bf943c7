import subprocess
import sys

from sparkdl_sync.cluster.yarn import outcome
from sparkdl_sync.storage import locate
from tests.support import ROOT, user_environment, wait_until

SCRIPT = """
import time
try:
    print("begun")
    time.sleep(300)
finally:
    print("tidied")
"""


def test_a_driver_that_is_asked_to_stop_ends_as_on_sigterm_and_reports_it(tmp_path, capsys):
    (tmp_path / "script.py").write_text(SCRIPT)
    reader = outcome.Reader(locate(tmp_path / "report.json"))
    assert not reader.ask_to_stop()
    line = [sys.executable, ROOT / "jobs" / "script.py", tmp_path / "script.py"]
    variables = user_environment(**{outcome.VARIABLE: str(tmp_path / "report.json")})
    with subprocess.Popen(line, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
        try:
            wait_until(lambda: reader.show_new() or "begun" in capsys.readouterr().out)
            assert reader.ask_to_stop()
            driver.wait(60)
        finally:
            driver.kill()
    reader.show_new()
    assert (driver.returncode, reader.exit_code, capsys.readouterr().out.strip()) == (75, 75, "tidied")
