"""Submits jobs to the test cluster, and asks it about them."""

import contextlib
import re
import subprocess

from tests.support import BIN, command, user_environment, wait_until


def submit(*words):
    return command("submit", *words)


@contextlib.contextmanager
def submitted(*words):
    line = [BIN / "sparkdl-sync", "submit", *map(str, words)]
    with subprocess.Popen(
        line, env=user_environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            yield job
        finally:
            job.terminate()


def applications(cluster):
    return (cluster.ask_yarn("apps")["apps"] or {}).get("app", [])


def application_in(messages):
    found = re.search(r"application_\d+_\d+", messages)
    assert found, messages
    return found[0]


def final_status(cluster, messages):
    def decided():
        status = cluster.ask_yarn(f"apps/{application_in(messages)}")["app"]["finalStatus"]
        return status != "UNDEFINED" and status

    return wait_until(decided, 30)
