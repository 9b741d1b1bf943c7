"""Reads a pandas table of raw columns into rows that a scorer takes, as Spark's columns are read in `transform`."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
import pandas as pd

from sparkdl_sync.dataset.typed import PROBLEM, Feature
from sparkdl_sync.sources.image_cells import read_cell
from sparkdl_sync.tasks.card_columns import column_names, scored_columns
from sparkdl_sync.tasks.encoding import UnusableRowError

_DATED = re.compile(r"\s*\d{4}-\d\d?-\d\d?")
_WHOLE = re.compile(r"\s*(-?\d{1,19})(\.0*)?\s*")


def rows_of(frame: pd.DataFrame, card: dict[str, Any]) -> list[Any]:
    """Give one row for each of the table's. A model of images alone reads the first column."""
    names = column_names(card)
    if not names:
        return [read_cell(None if _is_null(cell) else cell) for cell in frame.iloc[:, 0]]
    records = frame[list(dict.fromkeys(names))].to_dict("records")
    if typed := scored_columns(card):
        return [_typed_row(record, typed.features) for record in records]
    return [np.concatenate([_numbers(record[name]).reshape(-1) for name in names]) for record in records]


def _typed_row(record: dict[str, Any], features: tuple[Feature, ...]) -> dict[str, Any]:
    row: dict[str, Any] = {PROBLEM: None}
    try:
        for feature in features:
            names = (field.name for field in feature.fields())
            value = [record[name] for name in feature.packed] if feature.packed else record[feature.column]
            row.update(zip(names, _cells(feature, value), strict=True))
    except UnusableRowError as error:
        return {PROBLEM: str(error)}
    return row


def _cells(feature: Feature, value: Any) -> list[Any]:
    if feature.kind == "category":
        if not feature.shape:
            return [_category(value, feature.type)]
        return [[] if _is_null(value) else [_category(each, feature.type) for each in value]]
    if feature.kind == "text":
        return ["" if _is_null(value) else str(value)]
    if feature.kind == "time":
        return [_seconds(value)]
    if _is_null(value):
        if feature.type != "float64":  # `tabular` alone takes a missing number.
            raise UnusableRowError(f"{feature.column} is null")
        return [None]
    return [value] if feature.kind == "image" else _number_cells(feature, value)


def _number_cells(feature: Feature, value: Any) -> list[Any]:
    numbers = _numbers(value)
    lengths = zip(numbers.shape, feature.shape, strict=False)
    fits = numbers.ndim == len(feature.shape) and all(wanted in (None, length) for length, wanted in lengths)
    if not fits and not (feature.is_ragged and numbers.size == 0):
        raise UnusableRowError(f"{feature.column} does not have the shape {list(feature.shape)}")
    is_finite = np.isfinite(numbers)
    if feature.type != "float64" and (not is_finite.all() or (feature.type == "int64" and (numbers % 1).any())):
        raise UnusableRowError(f"{feature.column} is null, not finite or not whole")
    if feature.kind == "sparse":
        return [np.flatnonzero(numbers).tolist(), numbers[numbers != 0].astype(np.float32).tolist()]
    # A double would merge large ids.
    is_exact = feature.type == "int64" and numbers.ndim < 2 and np.asarray(value).dtype.kind == "i"
    flat = (np.asarray(value) if is_exact else np.where(is_finite, numbers, np.nan)).astype(feature.type).reshape(-1)
    return [flat.tolist() if feature.shape else flat[0].item()]


def _numbers(value: Any) -> Any:
    """Give a number, a nested list or a Spark ML vector as an array of doubles. What is no number becomes NaN."""
    if hasattr(value, "toArray"):
        return value.toArray()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.astype(float)
    try:
        return np.array(list(map(_numbers, value)) if isinstance(value, list | tuple | np.ndarray) else float(value))
    except (TypeError, ValueError):
        return np.array(np.nan)


def _category(value: Any, stored_type: str) -> str | int | None:
    """Give a category as the vocabulary has it. 5.0 is 5, because pandas turns whole numbers with nulls into floats."""
    if _is_null(value):
        return None
    name = str(value)
    if isinstance(value, bool | np.bool_):
        name = name.lower()
    elif isinstance(value, float | np.floating) and value.is_integer():
        name = str(int(value))
    if stored_type == "string":
        return name
    whole = _WHOLE.fullmatch(name)
    return int(whole[1]) if whole and abs(int(whole[1])) < 2**63 else None


def _seconds(value: Any) -> float | None:
    """Give a date or a time as seconds since 1970. One without a zone counts as UTC."""
    if _is_null(value) or (isinstance(value, str) and not _DATED.match(value)):
        return None
    moment = pd.to_datetime(value, errors="coerce", utc=True)
    return None if moment is pd.NaT else float(moment.timestamp())


def _is_null(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    return is_nan or value is None or value is pd.NaT or value is pd.NA
