"""Carries what a job returns from its workers to the driver, which runs no code that a stranger sent.

Where Spark does not encrypt, whoever reads the network has the attempt's certificate, and can send the hub anything.
So our own jobs' results are JSON.
Any other result is a pickle, whose digest the task hands back by another way: as its own result, through its launcher.
The driver loads only a pickle that has that digest. No key is involved, so there is none to overhear.
"""

from __future__ import annotations

import hashlib
import json
from typing import Any

from sparkdl_sync.cluster.launch.channel import pack, unpack
from sparkdl_sync.errors import WorkerError


def dump(value: object, *, as_json: bool) -> str:
    """Turn a worker's result into text that a message can hold."""
    return json.dumps(value) if as_json else pack(value)


def digest_of(text: str) -> str:
    """Give the digest by which a task vouches for its worker's result."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def load(text: str, rank: int, *, as_json: bool, digest: str | None = None) -> Any:
    """Undo `dump` on the driver. A pickle needs the `digest` that its task gave to the launcher."""
    if not as_json and digest != digest_of(text):
        raise WorkerError(
            f"The result that arrived for worker {rank} is not the one that its task saw, so it was not loaded. "
            "Someone else may have written to the driver's port. Turn on spark.authenticate and "
            "spark.network.crypto.enabled, and run it again.",
            rank,
        )
    try:
        return json.loads(text) if as_json else unpack(text)
    except Exception as error:
        raise WorkerError(f"The result of worker {rank} cannot be loaded on the driver: {error}", rank) from error
