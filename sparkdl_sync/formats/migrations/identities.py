"""identity.json, which tells what a user's code computes, and the starting weights.

Version 1 has no results. Its digests of bytecode are not read, but its numbers and its weights are still compared.
"""

from __future__ import annotations

from sparkdl_sync.formats.computation import digest
from sparkdl_sync.formats.migrations.versions import Content, read_versioned
from sparkdl_sync.storage import Location

VERSION = 2


def read(file: Location) -> Content:
    return read_versioned(file, VERSION, {1: _without_texts})


def _without_texts(content: Content) -> Content:
    """Version 1 stored strings as they were, cannot tell them from numbers, and may not mention a step."""
    values = content.get("values", {})
    if not isinstance(values, dict):
        return content  # It is damaged, which its reader reports.
    digests = {name: digest(text) for name, text in values.items() if isinstance(text, str) and text != "None"}
    return content | {"values": {"step": "None"} | values | digests}
