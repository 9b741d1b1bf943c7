"""Warns of classes that were probably not meant to be classes of their own."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from sparkdl_sync.columns.spelling import loose
from sparkdl_sync.console import say, some


def warn_of_spellings(classes: Sequence[str], respelt: Mapping[str, str]) -> None:
    """Name the labels that were taken for a class, and the classes that stay apart though they are almost alike."""
    if pairs := [f"'{label}' as '{usual}'" for label, usual in sorted(respelt.items())]:
        say(f"Labels that differ only in case or spaces are one class. Read {some(pairs)}.")
    spellings: dict[str, str] = {}
    alike = []
    for name in classes:
        first = spellings.setdefault(loose(name).strip(" .,;"), name)
        if first != name:
            alike.append(f"'{first}' and '{name}'")
    if alike:
        say(f"Warning: these are separate classes, though they are spelt almost alike: {some(alike)}.")


def warn_of_combinations(classes: Sequence[str]) -> None:
    """Name the classes whose words are all classes themselves, as in "cat dog"."""
    known = set(classes)
    words = {name: set(re.split(r"[\s,;|]+", name)) for name in classes}
    if combined := [f"'{name}'" for name in classes if len(words[name]) > 1 and words[name] <= known]:
        say(
            f"Warning: each of {some(combined)} is one class, though it reads like a list of other classes. "
            "For several labels, train on the table itself, with data.label_separator and data.label_column."
        )
