"""Makes the messages that tasks send, with defaults for what a test does not care about."""

from sparkdl_sync.cluster.launch import probe
from sparkdl_sync.cluster.launch.control import Findings, Raised
from sparkdl_sync.runs.messages import Beat

VERSIONS = probe.versions()


def raised(summary, rank=0, **fields):
    return Raised(rank, message=summary, summary=summary, traceback=summary, **fields)


def findings(host, gpus=(), versions=None, **fields):
    return Findings(0, host, "127.0.0.1", "lo", 1, list(gpus), VERSIONS | (versions or {}), [], [], **fields)


def beat(batches=1, exchanges=5, busy_seconds=0.0, micro_batches=0, is_excused=False):
    return Beat(batches, exchanges, busy_seconds, micro_batches, {}, is_excused)
