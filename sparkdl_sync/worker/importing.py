"""Makes a worker's first imports quicker."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Collect no garbage within the block, and never search the objects that exist at its end.

    Importing torch makes many lasting objects, and looking for garbage among them takes a seventh of its time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
