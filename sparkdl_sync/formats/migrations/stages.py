"""Saved Spark ML stages. Release 0.1.0 took a relative path from the file system's root."""

from __future__ import annotations

import posixpath

from sparkdl_sync.storage import Location
from sparkdl_sync.storage.default_file_system import on_default_file_system

VERSION = 1


def find(folder: Location, path: str) -> Location:
    """Find our files of the stage at `path`, which today are written to `folder`."""
    if ":/" in path or folder.exists():
        return folder
    from_root = on_default_file_system(posixpath.join("/", path), "Give a URI.")
    return from_root / folder.name if from_root else folder
