"""Turns a model's values for some rows into their predictions, as its card says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.arrays import Problems
from sparkdl_sync.formats.model_card import ModelCard
from sparkdl_sync.text import storable


def results_of(card: ModelCard, rows: int, values: Mapping[int, NDArray[Any]], problems: Problems) -> pa.RecordBatch:
    """Give the card's `results` for rows that each have either values or a problem."""
    problems = problems | {row: "the model gives NaN" for row, own in values.items() if np.isnan(own).any()}
    sound = [values[row] for row in range(rows) if row not in problems]
    flat = pa.array(np.concatenate([np.zeros(0), *sound]))
    lists = arrays.as_lists(flat, list(map(len, sound)))
    predictions = (
        pa.nulls(len(sound), card.prediction_type) if card.embedding or not sound else _predictions(card, sound, lists)
    )
    is_bad = np.isin(np.arange(rows), list(problems))
    places = pa.array(np.cumsum(~is_bad) - 1, mask=is_bad)
    errors = pa.array([storable(problems[row]) if row in problems else None for row in range(rows)], pa.string())
    return pa.RecordBatch.from_arrays([predictions.take(places), lists.take(places), errors], schema=card.results)


def class_values(card: ModelCard) -> pa.Array:
    """Give the classes in the type of a prediction."""
    kind = arrays.nesting(card.prediction_type)[1]
    return pa.array(card.outputs.classes, pa.string()).cast(kind)


def _predictions(card: ModelCard, values: list[NDArray[Any]], lists: pa.Array) -> pa.Array:
    """Give the chosen class, the labels that are likelier than not, or the numbers."""
    kind = card.prediction_type
    if not card.outputs.are_flags:
        if card.outputs.choose_class:
            return class_values(card).take(card.outputs.choices(np.stack(values)))
        return lists if arrays.is_list(kind) else lists.flatten()
    is_likely = lists.flatten().to_numpy() > 0.5
    if not arrays.is_text(kind.value_type):
        return arrays.as_lists(pa.array(is_likely.astype(float)), list(map(len, values)))
    flags = is_likely.reshape(len(values), -1)
    return arrays.as_lists(class_values(card).take(flags.nonzero()[1]), flags.sum(1))
