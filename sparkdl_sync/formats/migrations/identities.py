"""identity.json, which describes a user's code, its arguments and the starting weights."""

from __future__ import annotations

from collections.abc import Callable

from sparkdl_sync.formats.migrations.versions import Content, read_versioned
from sparkdl_sync.storage import Location

VERSION = 2


def read(file: Location, digest: Callable[[str], str]) -> Content:
    """Read a run's definition. `digest` gives what is stored in place of a text."""

    def without_texts(content: Content) -> Content:
        """Version 1 stored strings as they were, cannot tell them from numbers, and may not mention a step."""
        values = content.get("values", {})
        if not isinstance(values, dict):
            return content  # It is damaged, which its reader reports.
        digests = {name: digest(text) for name, text in values.items() if isinstance(text, str) and text != "None"}
        return content | {"values": {"step": "None"} | values | digests}

    return read_versioned(file, VERSION, {1: without_texts})
