"""Synchronous distributed deep learning on Spark.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from sparkdl_sync.errors import RequirementError, RunBusyError, RunStoppedError, SparkdlError, UsageError, WorkerError

if TYPE_CHECKING:
    from sparkdl_sync.api.datasets import Dataset, prepare
    from sparkdl_sync.api.fitting import fit
    from sparkdl_sync.api.functions import run
    from sparkdl_sync.api.loaders import Loader
    from sparkdl_sync.api.petastorm import petastorm_reader
    from sparkdl_sync.api.pretrained_models import Pretrained
    from sparkdl_sync.api.results import Run, latest, load
    from sparkdl_sync.api.searches import search
    from sparkdl_sync.api.sessions import session
    from sparkdl_sync.columns.category import Category
    from sparkdl_sync.columns.image import Image
    from sparkdl_sync.columns.mask import Mask
    from sparkdl_sync.columns.text import Text
    from sparkdl_sync.estimator import Estimator, Model
    from sparkdl_sync.images.decode import decode_image

__version__ = "0.2.0"
__all__ = [
    "Category",
    "Dataset",
    "Estimator",
    "Image",
    "Loader",
    "Mask",
    "Model",
    "Pretrained",
    "RequirementError",
    "Run",
    "RunBusyError",
    "RunStoppedError",
    "SparkdlError",
    "Text",
    "UsageError",
    "WorkerError",
    "decode_image",
    "fit",
    "latest",
    "load",
    "petastorm_reader",
    "prepare",
    "run",
    "search",
    "session",
]

# Imported on first use, so that a task or a quick command loads only what it needs.
_HOMES = {
    "Category": "columns.category",
    "Dataset": "api.datasets",
    "Estimator": "estimator",
    "Image": "columns.image",
    "Loader": "api.loaders",
    "Mask": "columns.mask",
    "Model": "estimator",
    "Pretrained": "api.pretrained_models",
    "Run": "api.results",
    "Text": "columns.text",
    "decode_image": "images.decode",
    "fit": "api.fitting",
    "latest": "api.results",
    "load": "api.results",
    "petastorm_reader": "api.petastorm",
    "prepare": "api.datasets",
    "run": "api.functions",
    "search": "api.searches",
    "session": "api.sessions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
