"""Prints a command's result on standard output."""

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from sparkdl_sync.console import one_line, printable


def print_result(arguments: Namespace, facts: Mapping[str, Any], text: str) -> None:
    """Print the facts if --json was given, and otherwise the text."""
    print(json.dumps(facts) if arguments.json else printable(text), flush=True)


def labelled(values: Mapping[str, Any]) -> list[str]:
    """Make a line of each name and its value. Empty values are left out."""
    return [f"{name:<9} {value}" for name, value in values.items() if value]


def aligned(table: Sequence[Sequence[str]]) -> str:
    """Lay rows out in columns. Empty columns are left out."""
    rows = [list(map(one_line, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
