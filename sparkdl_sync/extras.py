"""Imports the libraries of the `text` extra, which may not be installed."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from sparkdl_sync.errors import UsageError


def required(library: str) -> Any:
    """Import `transformers`, `tokenizers` or `peft`."""
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise UsageError(
            f"Text needs {library}, on the driver and the executors. Install it: pip install 'sparkdl-sync[text]'"
        ) from None


def loaded_model(kind: Any, source: str, **options: Any) -> Any:
    """Call `from_pretrained` so that it runs no code from the hub. Recent releases would fetch kernels."""
    if hasattr(required("transformers").PreTrainedModel, "use_kernels"):
        options["use_kernels"] = False
    return kind.from_pretrained(source, trust_remote_code=False, **options)


def heeds_longest_row(config: Any) -> bool:
    """Tell whether a model encodes positions by its longest row, so that rows cannot share a pass."""
    return "longrope" in config.to_json_string()


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back the notes of `transformers`, and its progress bars unless a terminal shows them."""
    logging = required("transformers").utils.logging
    verbosity = logging.get_verbosity()
    shows_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()
