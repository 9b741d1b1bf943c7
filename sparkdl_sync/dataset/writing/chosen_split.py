"""Splits a table by the time or the group that a user has named. Rows of one time or one group stay together."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.category import Category
from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.hashing import Hashes
from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.schema import names_of
from sparkdl_sync.columns.spelling import shown
from sparkdl_sync.columns.time import TimeColumn
from sparkdl_sync.columns.traits import Trait
from sparkdl_sync.config.schema import Split
from sparkdl_sync.console import count, say
from sparkdl_sync.dataset.holdout import Holdout
from sparkdl_sync.dataset.writing import groups
from sparkdl_sync.dataset.writing.staged_rows import HELD_OUT_OF, MOST_HELD_OUT
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.other_columns import NO_KEY
from sparkdl_sync.sources.partitions import Batches, Partitions, Where
from sparkdl_sync.sources.survey import has_label, survey
from sparkdl_sync.sources.table import Table

# Times are counted in so many equal spans, and the cut lies between two of them.
_SPANS = 2**18


def decided(table: Table, split: Split, seed: int, label: str | None) -> Holdout:
    """Find the rule for a table, and say it. Rows that have no `label` do not count."""
    name = table.field(str(split.column)).name
    if not arrays.is_scalar(table.field(name).type):
        raise UsageError(f"The column {name} has the type {table.field(name).type}, and a split needs single values.")
    profile = survey(table, None, [name])[name]
    fraction = split.fraction or min(1 / HELD_OUT_OF, MOST_HELD_OUT / profile.rows)
    cells = table.partitions.select([name])
    if label:
        cells = Where(table.partitions, label, has_label).select([name])
    if split.group:
        column = Category(name).described(names_of(name, name, 0), 0, profile)
        return _by_group(cells, column, fraction, seed).changed(fraction=split.fraction)
    return _by_time(cells, _time_column(name, profile), fraction).changed(fraction=split.fraction)


def sides(table: Table, holdout: Holdout) -> tuple[Table, Table]:
    """Give the rows that train, and those that validate."""
    assert holdout.column is not None
    name = table.field(holdout.column.source).name

    def side(validates: bool) -> Table:
        return replace(table, partitions=Where(table.partitions, name, functools.partial(_is_on, holdout, validates)))

    return side(False), side(True)


def time_in_words(holdout: Holdout) -> str:
    """Name the first time that validates."""
    time = holdout.first_time or 0
    if not isinstance(holdout.column, TimeColumn):
        return f"{time:.15g}"
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")


def _is_on(holdout: Holdout, validates: bool, cells: pa.Array) -> NDArray[np.bool_]:
    assert holdout.column is not None
    if holdout.groups is None:
        return np.asarray((_times(holdout.column, cells) >= float(holdout.first_time or 0)) == validates)
    keys = _keys(holdout.column, cells)
    return np.asarray(((keys != NO_KEY) & holdout.groups(keys)) == validates)


def _time_column(name: str, profile: Profile) -> Column:
    names = names_of(name, name, 0)
    if profile[Trait.TIME]:
        return TimeColumn(**names, dates=profile.time_spelling())
    if not profile.are_numbers:
        held = f"holds {shown(profile.words[0])}" if profile.words else "has neither"
        raise UsageError(f"split.time needs dates such as 2024-01-31, or numbers, and the column {name} {held}.")
    return NumberColumn(**names, is_ranked=True, spelling=profile.number_spelling())


def _times(column: Column, cells: pa.Array) -> NDArray[np.float64]:
    values, problems = column.read({column.source: cells})
    times = np.asarray(values.to_numpy(zero_copy_only=False), np.float64)
    if problems or np.isnan(times).any():
        fault = next(iter(problems.values()), f"{column.source} is null in some rows")
        raise UsageError(f"The split goes by time, and the column {fault}. Drop or mend those rows.")
    return times


def _keys(column: Column, cells: pa.Array) -> Hashes:
    values = column.read({column.source: cells}).values
    return np.where(arrays.flags(values.is_null()), NO_KEY, column.hashes(values))


def _by_time(cells: Partitions, column: Column, fraction: float) -> Holdout:
    def ends_of(batches: Batches) -> list[float]:
        return [
            end(times) for times in (_times(column, batch.column(0)) for batch in batches) for end in (np.min, np.max)
        ]

    ends = [end for part in cells.results(ends_of) for end in part]
    if len(set(ends)) < 2:
        raise UsageError(f"split.time needs two different times or more, and {column.source} has one at most.")
    least, most = min(ends), max(ends)
    if all(re.fullmatch(r"[1-5]?\d\.(19|20)\d\d", f"{end:.4f}") and end == round(end, 4) for end in ends):
        raise UsageError(
            f"{column.source} has values such as {most:.4f}, which are out of order as numbers. Give dates."
        )

    def spans_of(batches: Batches) -> Iterator[pa.Table]:
        for times in (_times(column, batch.column(0)) for batch in batches):
            spans = ((times - least) / (most - least) * _SPANS).astype(np.int64)
            yield pa.table({"span": spans, "first": times, "rows": np.ones(len(times), np.int64)})

    spans = cells.reduced(lambda batches: _joined(spans_of(batches)), _joined).sort_by("span")
    rows = spans["rows"].to_numpy()
    from_here = np.cumsum(rows[::-1])[::-1]
    cut = 1 + int(np.abs(from_here[1:] / rows.sum() - fraction).argmin())
    holdout = Holdout(by="time", column=column, first_time=spans["first"][cut].as_py())
    share = from_here[cut] / rows.sum()
    say(f"Rows with {column.source} from {time_in_words(holdout)} on validate, which is {share:.0%} of them.")
    return holdout


def _joined(parts: Iterator[pa.Table]) -> pa.Table:
    """Add up spans, each with its first time and its number of rows."""
    total = pa.schema({"span": pa.int64(), "first": pa.float64(), "rows": pa.int64()}).empty_table()
    for part in parts:
        joined = pa.concat_tables([total, part]).group_by("span").aggregate([("first", "min"), ("rows", "sum")])
        total = joined.select(["span", "first_min", "rows_sum"]).rename_columns(total.column_names)
    return total


def _by_group(cells: Partitions, column: Column, fraction: float, seed: int) -> Holdout:
    def sampled(batches: Batches) -> list[groups.Sample]:
        sample = None
        for keys in (_keys(column, batch.column(0)) for batch in batches):
            sample = groups.Sample.of(keys, keys, keys, sample)
        return [sample] if sample else []

    def merged(parts: Iterator[list[groups.Sample]]) -> list[groups.Sample]:
        return functools.reduce(lambda some, more: [groups.Sample.merged(some + more)], filter(None, parts), [])

    samples = cells.reduced(sampled, merged)
    if not samples or samples[0].distinct < 2:
        raise UsageError(f"split.group needs two groups or more, and {column.source} has one at most.")
    (sample,) = samples
    rule = groups.rule_for(sample, fraction, seed, by_class=False)
    if sample.is_whole and not rule.held_out:
        rule = rule.changed(held_out=(int(sample["key"][sample["rows"].argmin()]),))
    held = (
        f"{len(rule.held_out)} of {count(len(rule.counted), 'value')}"
        if rule.counted
        else f"{fraction:.0%} of the values"
    )
    say(f"The rows of {held} of {column.source} validate.")
    return Holdout(by="group", column=column, groups=rule)
