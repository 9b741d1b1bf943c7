"""The values that a search may give its settings."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from sparkdl_sync.config.resolve import parse_pairs
from sparkdl_sync.config.schema import PLACEMENT, RunConfig, flatten
from sparkdl_sync.errors import UsageError

# The data is prepared once, and the trials are judged alike.
_FIXED = ("data", "split", "text", "best", "hurdles", *PLACEMENT)


class Range(NamedTuple):
    low: float
    high: float
    is_log: bool

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


Space = dict[str, Range | list[Any]]


def space_of(given: Mapping[str, Any]) -> Space:
    """Check a space, in which a list has choices, and a tuple is (low, high) or (low, high, "log")."""
    if not isinstance(given, Mapping) or not given:
        raise UsageError('space is empty. Give it like {"lr.base": (3e-4, 1e-2, "log"), "batch_size": [128, 256]}.')
    space: Space = {}
    for name, values in flatten(dict(given)).items():
        if name.partition(".")[0] in _FIXED:
            raise UsageError(f"{name} cannot be searched, because all the trials share it. Give it one value.")
        if isinstance(values, (list, range)) and len(values):
            space[name] = [_plain(value) for value in values]
        else:
            space[name] = _range(name, values, is_whole=_takes_whole_numbers(name))
    return space


def parse(word: str) -> tuple[str, Any]:
    """Read a word of a command line: `key=a,b`, `key=low:high` or `key=low:high:log`."""
    name, _, text = word.partition("=")
    low, *rest = text.split(":")
    if not name or not text:
        raise UsageError(f"{word} has no values. Write it like batch_size=128,256 or lr.base=3e-4:1e-2:log.")
    if text.startswith("["):
        return name, list(parse_pairs([word])[name])
    if rest and "," not in text:
        return name, tuple(map(_typed, (low, *rest)))
    return name, [_typed(value.strip()) for value in text.split(",")]


def _takes_whole_numbers(name: str) -> bool:
    """The setting decides, so that (0, 1) for a dropout is all that lies between."""
    schema = RunConfig.model_json_schema()
    section, _, key = name.rpartition(".")
    fields = schema["properties"]
    if reference := fields.get(section, {}).get("$ref"):
        fields = schema["$defs"][reference.rpartition("/")[2]]["properties"]
    field = fields.get(key, {})
    return any(option.get("type") == "integer" for option in field.get("anyOf", [field]))


def _typed(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return None if text == "null" else text


def _plain(value: Any) -> Any:
    """Give a choice in JSON's types, as it is stored."""
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    value = os.fspath(value) if isinstance(value, os.PathLike) else getattr(value, "item", lambda: value)()
    if not (value is None or isinstance(value, (str, int, float))):
        raise UsageError(f"A search chooses among settings' values, and {value!r:.60} is none.")
    return value


def _range(name: str, values: Any, *, is_whole: bool) -> Range:
    is_pair = isinstance(values, tuple) and len(values) >= 2 and values[2:] in ((), ("log",))
    if not is_pair or not all(isinstance(end, numbers.Real) and not isinstance(end, bool) for end in values[:2]):
        raise UsageError(f'{name} is {values!r:.60}. Give a list of choices, (low, high) or (low, high, "log").')
    if name in ("batch_size", "micro_batch"):
        raise UsageError(f"batch_size must be a multiple of micro_batch. Give {name} a list, such as [128, 256].")
    low, high = map(int if is_whole else float, values[:2])
    if not low < high or (len(values) == 3 and low <= 0):
        raise UsageError(f"{name} is {values!r}. A range goes up, and a logarithmic one starts above 0.")
    return Range(low, high, len(values) == 3)
