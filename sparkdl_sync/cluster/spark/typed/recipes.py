"""Chooses the columns that the recipes `tabular` and `finetune-text` learn from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pyspark.sql import DataFrame

from sparkdl_sync.cluster.spark.typed import any_table, columns
from sparkdl_sync.config.features import Category, Source, column_of
from sparkdl_sync.console import say, some
from sparkdl_sync.dataset.typed import Feature, Label
from sparkdl_sync.errors import UsageError


def text_column(
    frame: DataFrame,
    named: Mapping[str, Source],
    others: Sequence[str],
    named_by: str = "data.features, or with features= in Python",
) -> str:
    """Give the column that was named, or else the one called `text`, or the only one of strings among `others`."""
    if len(named) > 1:
        raise UsageError(f"finetune-text takes one column, not {some(list(named))}. Join them with concat_ws first.")
    if named:
        return column_of(next(iter(named.values())))
    texts = [name for name in others if columns.is_text(columns.type_of(frame, name))]
    likely = [name for name in texts if name.casefold() == "text"] or texts
    if len(likely) != 1:
        raise UsageError(
            f"Cannot tell which column is the text: the table has {some(frame.columns, 30)}. Name it with {named_by}."
        )
    say(f"Read as text: {likely[0]}.")
    return likely[0]


def table_features(
    frames: Sequence[DataFrame],
    named: Mapping[str, Source],
    others: Sequence[str],
    categories: Sequence[str],
    label: Label,
) -> list[Feature]:
    """Describe the columns that were named, or else all the `others`, by the rows that have a label."""
    if not all(isinstance(source, str | Category) for source in named.values()):
        raise UsageError("tabular takes numbers, categories and dates. For sds.Text or sds.Image, give your own model.")
    forced = [*categories, *(source.column for source in named.values() if isinstance(source, Category))]
    names = list(map(column_of, named.values())) or others
    labelled = frames[0].where(columns.read_label(frames[0], label).values[0].isNotNull())
    return any_table.describe_table([labelled, *frames[1:]], names, forced, are_chosen=bool(named))
