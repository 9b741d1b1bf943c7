"""Holds a portable model to the run's own scoring, on a few validation rows."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparkdl_sync.columns.column import Cells
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.dataset.reader import SplitReader, taken
from sparkdl_sync.dataset.unlike_rows import ROWS_READ, unlike_rows
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.storage import Location

ROWS = 8
_TOLERANCE = 1e-4


class DifferenceError(SparkdlError):
    """An export does not give the run's values."""


class Written(NamedTuple):
    """What is known of a portable model once it is written."""

    difference: float  # the largest from the run's own values
    remarks: Sequence[str] = ()  # how to use it


def validation_cells(dataset: Location, manifest: Manifest, inputs: Schema) -> Cells:
    """Give the most unlike of the first validation rows, as a user would."""
    reader = SplitReader(dataset, manifest, "val", inputs.arrow_schema().names)
    rows = reader.rows_at(range(min(ROWS_READ, manifest.splits["val"].group_rows[0])))
    return inputs.cells_of(taken(rows, unlike_rows(rows, ROWS)))


def single_rows(cells: Cells) -> list[Cells]:
    """Make a batch of each row."""
    rows = len(next(iter(cells.values())))
    return [{source: own.slice(row, 1) for source, own in cells.items()} for row in range(rows)]


def checked_difference(theirs: Any, ours: Any) -> float:
    """Give the largest difference of two sets of values. It raises unless they agree to four digits."""
    got = np.asarray(theirs, float).reshape(-1)
    expected = np.asarray(ours, float).reshape(-1)
    difference = float(np.abs(got - expected).max()) if got.shape == expected.shape else np.inf
    if not difference <= _TOLERANCE * max(1, np.abs(expected).max()):
        raise DifferenceError(
            f"The export differs from the run by {difference:.2g}, so nothing was written. "
            "A model that draws random numbers in evaluation mode or branches on its inputs can cause that, "
            "and so can an adapter's base that has changed."
        )
    return difference


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back a library's notes on its own workings, and its progress bars."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
