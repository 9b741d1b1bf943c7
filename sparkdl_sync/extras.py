"""Imports the libraries of the `text` extra, which may not be installed."""

from __future__ import annotations

import importlib
from typing import Any

from sparkdl_sync.errors import UsageError


def required(library: str) -> Any:
    """Import `transformers` or `tokenizers`."""
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise UsageError(
            f"Text needs {library}, on the driver and the executors. Install it: pip install 'sparkdl-sync[text]'"
        ) from None
