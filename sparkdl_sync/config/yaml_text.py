"""Reads the YAML that people write, within limits."""

from __future__ import annotations

from typing import Any

import yaml

from sparkdl_sync.errors import UsageError, first_line
from sparkdl_sync.text import decode_text

MAX_BYTES = 64 * 1024
_MAX_DEPTH = 8


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which PyYAML would let overwrite the first in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse(raw: bytes | str, name: str) -> Any:
    """Parse one YAML document; `name` says in errors where it came from."""
    text = decode_text(raw, name) if isinstance(raw, bytes) else raw
    # Editors indent with tabs and web pages with no-break spaces. No setting's value holds either.
    text = text.replace("\t", "  ").replace("\xa0", " ")
    try:
        _check_shape(text, name)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{name}{line}: {error.problem}. Correct the YAML there.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{name} is not YAML text: {first_line(error)}.") from None


def _check_shape(text: str, name: str) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise UsageError(f"{name} is nested more than {_MAX_DEPTH} deep; settings have two levels.")
        if isinstance(event, yaml.AliasEvent):
            raise UsageError(f"{name} uses the YAML alias *{event.anchor}; write the value out.")
