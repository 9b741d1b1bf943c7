"""Runs spark-submit, shows the job's own output in place of Spark's, and gives the job's exit code."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

from sparkdl_sync.cluster.spark.installation import encode_properties, spark_home
from sparkdl_sync.cluster.spark.job_errors import set_up_problem
from sparkdl_sync.cluster.spark.resources import WAIT, Settings, wait_seconds
from sparkdl_sync.cluster.yarn import keytabs, outcome
from sparkdl_sync.cluster.yarn.spark_submit import SparkSubmit, home_folder
from sparkdl_sync.console import say
from sparkdl_sync.errors import SparkdlError, UsageError
from sparkdl_sync.resources import shipped
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.hadoop_settings import settings_folder

_SAY_SECONDS = 20
_STOP_SECONDS = 180
_STATE = re.compile(r"Application report for (application_\d+_\d+) \(state: (\w+)\)")
_DIAGNOSTICS = re.compile(r"^\t diagnostics: (.*?)\n\t ApplicationMaster host", re.MULTILINE | re.DOTALL)


def run(command: SparkSubmit, site: Settings) -> int:
    """Run spark-submit, show the driver's output as it comes, and give the driver's exit code."""
    settings = {**site, **command.settings}
    with contextlib.ExitStack() as cleanup:
        private = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sparkdl-sync-")))
        report = _new_report(home_folder(settings) / "reports" if command.in_cluster else locate(private))
        cleanup.callback(_discard, report)
        cleanup.callback(_discard, outcome.stop_file(report))
        variables = _spark_variables(in_cluster=command.in_cluster)
        more = {}
        if command.in_cluster:
            more[f"spark.yarn.appMasterEnv.{outcome.VARIABLE}"] = str(report)
        else:
            variables[outcome.VARIABLE] = str(report)
            if packages := command.program.packages:
                variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(packages)]))
        more |= keytabs.shipped(command.keytab, settings, private)
        # A properties file takes the place of spark-defaults.conf.
        properties = private / "spark.properties"
        properties.write_bytes(encode_properties({**site, **command.secrets}))
        with tempfile.NamedTemporaryFile(prefix="sparkdl-sync-", suffix=".log", delete=False) as output:
            process = subprocess.Popen(
                command.words(more, str(properties)),
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        log = Path(output.name)
        code = _Job(process, log, outcome.Reader(report), settings).follow()
    if code == 1:
        say(f"Spark's log is {log}")
    else:
        log.unlink()
    return code


def _new_report(folder: Location) -> Location:
    """Make an empty file for a driver's output, where no other user can read it."""
    folder.make_private_folder()
    report = folder / f"sparkdl-sync-{uuid.uuid4().hex[:12]}.json"
    report.write(b"", exclusive=True)
    return report


def _spark_variables(*, in_cluster: bool) -> dict[str, str]:
    """Give the environment of Spark's own programs."""
    java_options = [f"-Dlog4j.configurationFile={(shipped('conf') / 'submit-log4j2.properties').as_uri()}"]
    if in_cluster:
        # This JVM only uploads and waits, and does so sooner without the optimising compiler.
        java_options.append("-XX:TieredStopAtLevel=1")
    java_options.append(os.getenv("SPARK_SUBMIT_OPTS", ""))
    variables = os.environ | {"SPARK_HOME": str(spark_home()), "SPARK_SUBMIT_OPTS": " ".join(java_options).strip()}
    if folder := settings_folder():
        variables["HADOOP_CONF_DIR"] = str(folder)  # Spark does not look in the other places that we do.
    return variables


def _discard(file: Location) -> None:
    with contextlib.suppress(OSError):
        file.remove()


class _Job:
    """A running spark-submit, whose log tells what YARN is doing."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path, reader: outcome.Reader, settings: Settings) -> None:
        self._process = process
        self._log = log
        self._reader = reader
        self._settings = settings
        self._application: str | None = None
        self._state = ""
        self._submitted = self._said = 0.0

    def follow(self) -> int:
        """Wait for the job, and give its exit code. Ctrl-C asks it to stop, and a second one kills it."""
        try:
            try:
                self._show_until(math.inf)
            except KeyboardInterrupt:
                if not (self._ask_to_stop() and self._show_until(time.monotonic() + _STOP_SECONDS)):
                    raise
        except BaseException:
            self._kill()
            raise
        self._watch_queue()
        self._reader.show_new()
        if self._reader.exit_code is None:
            raise self._failure()
        return self._reader.exit_code

    def _show_until(self, deadline: float) -> bool:
        """Show the job's output until it ends or the deadline passes. Tell whether it ended."""
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.5)
            self._watch_queue()
            self._reader.show_new()
        return self._process.poll() is not None

    def _ask_to_stop(self) -> bool:
        """Ask the driver to stop with a checkpoint. Tell whether there was one to ask."""
        if asked := self._state == "RUNNING" and self._reader.ask_to_stop():
            say("Asked the driver to stop, with a checkpoint if it is training. Press Ctrl-C to end it at once.")
        return asked

    def _watch_queue(self) -> None:
        """Say why the application is still queued, and give up once the wait is too long."""
        if self._state not in ("", "NEW", "NEW_SAVING", "SUBMITTED", "ACCEPTED"):
            return
        reports = _STATE.findall(self._text())
        now = time.monotonic()
        if not reports:
            return
        if self._application is None:
            self._submitted = self._said = now
            say(f"Submitted {reports[-1][0]}.")
        self._application, self._state = reports[-1]
        if self._state == "ACCEPTED" and self._process.poll() is None:
            limit = wait_seconds(self._settings)
            queue = self._settings.get("spark.yarn.queue", "default")
            why = self._diagnostics()[:300]
            # Spark repeats YARN's reason only when the state changes, so either of these may stand for the other.
            if "is launched" in why or "is Activated" in why:
                why = "It waits for a container, or for a node to unpack the environment, which a first job must."
            awaited = f"The application master has not started in the queue {queue}. {why}"
            if now - self._submitted > limit:
                raise UsageError(f"Gave up after {limit:g} s: {awaited}\nWait longer with --wait ({WAIT}).")
            if now - self._said > _SAY_SECONDS:
                self._said = now
                say(f"Waiting, for up to {limit - (now - self._submitted):.0f} s more: {awaited}")

    def _kill(self) -> None:
        """Leave nothing running on the cluster."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if submitted := re.search(r"Submitting application (application_\d+_\d+)", self._text()):
            say(f"Ending {submitted[1]}.")
            tool = [str(spark_home() / "bin" / "spark-class"), "org.apache.hadoop.yarn.client.cli.ApplicationCLI"]
            variables = _spark_variables(in_cluster=True)
            done = subprocess.run([*tool, "application", "-kill", submitted[1]], env=variables, capture_output=True)
            if done.returncode:
                say(f"That failed. Run: yarn application -kill {submitted[1]}")

    def _failure(self) -> SparkdlError:
        """Explain a driver that never said how it ended, because it did not start or was killed."""
        lines = [line for line in self._text().splitlines() if re.search(r"Exception|Error|ERROR", line)]
        reason = self._diagnostics() or "\n".join(line for line in lines if not line.startswith("\t"))[-2000:]
        logs = ""
        if self._application:
            logs = f"; the containers' are shown by: yarn logs -applicationId {self._application}"
        return set_up_problem(reason) or SparkdlError(
            f"The job ended without a result: {reason[:2000]}\nSpark's log is {self._log}{logs}"
        )

    def _diagnostics(self) -> str:
        latest = ["", *_DIAGNOSTICS.findall(self._text())][-1]
        return "" if latest == "N/A" else re.sub(r"^\[.*?\] |\n\tat .*", "", latest).strip()

    def _text(self) -> str:
        return self._log.read_text(errors="replace")
