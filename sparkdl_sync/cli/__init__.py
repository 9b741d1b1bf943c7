"""The command line. It runs a command or a user's script, and turns errors into exit codes."""

import io
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Sequence

from sparkdl_sync.cli.parser import parse
from sparkdl_sync.cluster.spark import application_master, hadoop_overrides
from sparkdl_sync.cluster.yarn.outcome import reported
from sparkdl_sync.console import say
from sparkdl_sync.environ import SLEEPING_THREADS
from sparkdl_sync.errors import RunStoppedError, SparkdlError, UsageError
from sparkdl_sync.storage.full_disk import full_disk_message, is_full


def main(argv: Sequence[str] | None = None) -> int:
    """Run one `sparkdl-sync` command, and give its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # cron often has an ASCII locale.

    def command() -> int:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        return arguments.command.execute(arguments) or 0

    return _run_as_driver(command)


def run_script(argv: Sequence[str]) -> int:
    """Run a user's Python file as a program, and give its exit code."""

    def script() -> int:
        sys.argv = list(argv)
        sys.path.insert(0, os.path.dirname(os.path.abspath(argv[0])))
        try:
            runpy.run_path(argv[0], run_name="__main__")
        except SystemExit as stop:
            if stop.code is None or isinstance(stop.code, int):
                return stop.code or 0
            say(str(stop.code))
            return 1
        return 0

    return _run_as_driver(script)


def _run_as_driver(work: Callable[[], int]) -> int:
    """Do the work, and tell `submit` and YARN how it ended, if they started this process."""
    os.environ.update(SLEEPING_THREADS | dict(os.environ))
    hadoop_overrides.follow_spark()
    if not application_master.is_here():
        return reported(lambda: _exit_code(work))
    with application_master.registered_in_time():
        code = reported(lambda: _exit_code(work))
    application_master.settle(code)
    return code


def _exit_code(work: Callable[[], int]) -> int:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return work()
    except (RunStoppedError, KeyboardInterrupt) as stop:
        say(str(stop) or "Stopped. Repeat the command to carry on.")
        return RunStoppedError.exit_code
    except SparkdlError as error:
        _say_error(str(error), error)
        return error.exit_code
    except OSError as error:
        _say_error(full_disk_message(error) if is_full(error) else str(error), error)
        return UsageError.exit_code if isinstance(error, PermissionError) else SparkdlError.exit_code


def _say_error(message: str, error: Exception) -> None:
    say("\n".join([f"error: {message}", *getattr(error, "__notes__", [])]))
