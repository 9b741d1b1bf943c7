"""Finds a table's column of text."""

from __future__ import annotations

from collections.abc import Sequence

from sparkdl_sync.columns import arrays
from sparkdl_sync.console import say, some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.survey import survey
from sparkdl_sync.sources.table import Table


def text_column(table: Table, named: Sequence[str], others: Sequence[str], named_by: str) -> str:
    """Give the column that was named, or else the one called `text`, or the only one of words among `others`."""
    if len(named) > 1:
        raise UsageError(f"finetune-text takes one column, not {some(named)}. Join them with concat_ws first.")
    if named:
        return named[0]
    texts = [name for name in others if arrays.is_text(table.field(name).type)]
    likely = [name for name in texts if name.casefold() == "text"] or texts
    if len(likely) > 1:
        likely = [name for name, profile in survey(table, None, likely).items() if profile.words]
    if len(likely) != 1:
        raise UsageError(
            f"Cannot tell which column is the text: the table has {some(table.names, 30)}. Name it with {named_by}."
        )
    say(f"Read as text: {likely[0]}.")
    return likely[0]
