"""Prepares the embedded sample of Fashion-MNIST, and trains on it with two barrier tasks."""

from __future__ import annotations

import itertools

from sparkdl_sync.api.datasets import prepare
from sparkdl_sync.api.fitting import fit
from sparkdl_sync.api.results import Run
from sparkdl_sync.cluster.launch.hardware import host_gpus
from sparkdl_sync.cluster.spark.session import spark_context
from sparkdl_sync.console import say
from sparkdl_sync.dataset.manifest import MANIFEST
from sparkdl_sync.dataset.writing import staging
from sparkdl_sync.resources import PACKAGE
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.replacing import json_with

_WORKERS = 2


def demo(folder: Location, master: str | None) -> Run:
    """Train a new run in `folder`. The dataset is made there by the first call."""
    dataset = folder / "data"
    names = itertools.chain(["run"], (f"run-{number}" for number in itertools.count(2)))
    run = next(folder / name for name in names if not (folder / name).exists())
    folder.require_writable()
    is_prepared = _is_manifest(dataset / MANIFEST)
    if not is_prepared:
        staging.require_free(dataset, overwrite=False)
    say("Starting Spark.")
    with spark_context(master, _WORKERS):
        if not is_prepared:
            prepare(PACKAGE / "sample", str(dataset))
        device = "cpu" if len(host_gpus()) < _WORKERS else "auto"
        return fit(
            "small-images", data=str(dataset), run=str(run), workers=_WORKERS, device=device, epochs=8, batch_size=64
        )


def _is_manifest(file: Location) -> bool:
    return file.exists() and not file.is_dir() and json_with("fingerprint", "splits")(file)
