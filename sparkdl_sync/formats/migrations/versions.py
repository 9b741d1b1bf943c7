"""The one way to read a stored JSON file: check its version, and bring it to today's form."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location

Content = dict[str, Any]
Migrations = Mapping[int, Callable[[Content], Content]]


def read_versioned(location: Location, newest: int, migrations: Migrations | None = None) -> Content:
    """Read a JSON file, refusing one that a later release wrote.

    Each migration stands under the last version that needs it. They are applied in the order of those versions.
    """
    content = location.read_json()
    version = content.get("format_version")
    if not isinstance(version, int):
        raise UsageError(f"{location} has no format_version, so sparkdl-sync did not write it.")
    if version > newest:
        raise UsageError(
            f"{location} has format version {version}, and this release reads up to {newest}. Upgrade sparkdl-sync."
        )
    for last_version, migrate in sorted((migrations or {}).items()):
        if version <= last_version:
            content = migrate(content)
    return content
