"""Counts and names the values of a table that a model does not get as they are: the missing, the unseen and the cut."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from sparkdl_sync.columns.schema import Remarks, Schema
from sparkdl_sync.console import say, some
from sparkdl_sync.sources.partitions import Batches
from sparkdl_sync.sources.table import Table

_COLUMNS_SHOWN = 30


def count_remarks(table: Table, schema: Schema, files: Mapping[str, bytes]) -> dict[str, dict[str, int]]:
    """Give, for a word such as "missing", the number of such values in each column of the features."""
    schema = Schema(layout=schema.layout, features=tuple(each for each in schema.features if each.has_remarks))
    if not schema.features:
        return {}
    binding = table.bound(schema)

    def of_partition(batches: Batches) -> Remarks:
        return sum((schema.remarks(binding(batch), files) for batch in batches), Counter())

    counts = table.partitions.select(binding.selected).reduced(of_partition, lambda parts: sum(parts, Counter()))
    by_word: dict[str, dict[str, int]] = {}
    for (source, word), values in sorted(counts.items()):
        by_word.setdefault(word, {})[source] = values
    return by_word


def say_remarks(by_word: Mapping[str, Mapping[str, int]]) -> None:
    for word, counts in sorted(by_word.items()):
        most_first = sorted(counts.items(), key=lambda pair: -pair[1])
        listed = [f"{values:,} in {source}" for source, values in most_first]
        say(f"Values that are {word}: {some(listed, _COLUMNS_SHOWN)}.")
