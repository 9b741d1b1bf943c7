"""Reads the image that a table's cell holds or names."""

from __future__ import annotations

from typing import Any

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources import image_columns
from sparkdl_sync.sources.index.file import MAX_IMAGE_BYTES, Unreadable
from sparkdl_sync.storage import locate


def read_cell(cell: Any) -> bytes | Unreadable | None:
    """Give a cell's encoded image, reading it if the cell is a path. A null gives None."""
    if isinstance(cell, dict) and cell.get("bytes", cell.get("data")) is None and not cell.get("path"):
        return None
    content, path = image_columns.image_in(cell)
    if content is not None or not path:
        return content
    try:
        info = locate(path).info()
        if info is not None and info.size > MAX_IMAGE_BYTES:
            return Unreadable(f"{info.size:,} bytes is past the limit of {MAX_IMAGE_BYTES:,}")
        return locate(path).read()
    except (FileNotFoundError, PermissionError, IsADirectoryError, UsageError) as error:
        return Unreadable(str(error))
