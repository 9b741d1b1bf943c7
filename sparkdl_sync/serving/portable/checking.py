"""Holds a portable model to the run's own scoring, on a few validation rows."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.dataset.reader import SplitReader
from sparkdl_sync.dataset.typed import PROBLEM, Feature
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.spec import TaskSpec

_ROWS = 8
_TOLERANCE = 1e-4
_MADE_UP_SIDE = 100


class Written(NamedTuple):
    """What is known of a portable model once it is written."""

    difference: float  # the largest from the run's own values
    remarks: Sequence[str] = ()  # how to use it


def validation_rows(dataset: Location, manifest: Manifest) -> list[Any]:
    """Give the first validation rows, in the form that a scorer takes."""
    split = manifest.splits["val"]
    typed = manifest.typed
    columns = ["features" if manifest.table else "image"]
    if typed:
        columns = [field.name for feature in typed.features for field in feature.fields()]
    folder = manifest.folder(dataset, "val")
    reader = SplitReader(folder, split, columns, 2**30, foreign=manifest.foreign, as_arrow=typed is not None)
    stored = reader.rows_at(range(min(_ROWS, split.group_rows[0])))
    if manifest.table:
        return [np.frombuffer(row, np.float32) for row in stored["features"]]
    if typed is None:
        return list(stored["image"])
    cells = [
        column if isinstance(column, list) else column.to_pylist() for column in (stored[name] for name in columns)
    ]
    return [dict(zip(columns, row, strict=True)) | {PROBLEM: None} for row in zip(*cells, strict=True)]


def made_up_rows(spec: TaskSpec) -> list[Any]:
    """Give rows for a run whose dataset is gone."""
    generator = np.random.default_rng(0)
    if spec.table:
        return list(generator.integers(2, size=(_ROWS, spec.table.width)).astype(np.float32))
    if spec.typed is None:
        return [_noise(generator) for _ in range(_ROWS)]
    features = spec.typed.features
    rows = [{name: cell for each in features for name, cell in _cells(each, generator).items()} for _ in range(_ROWS)]
    return [row | {PROBLEM: None} for row in rows]


def _cells(feature: Feature, generator: np.random.Generator) -> dict[str, Any]:
    if feature.kind == "sparse":
        return {field.name: [1] for field in feature.fields()}
    if feature.kind == "image":
        return {feature.stored: _noise(generator)}
    bits = generator.integers(2, size=feature.width)
    values = bits.astype(str if feature.type == "string" else feature.type).tolist()
    return {feature.stored: values if feature.shape else values[0]}


def _noise(generator: np.random.Generator) -> bytes:
    return as_png(generator.integers(256, size=(_MADE_UP_SIDE, _MADE_UP_SIDE, 3), dtype=np.uint8))


def as_png(pixels: Any) -> bytes:
    """Encode pixels without loss."""
    buffer = io.BytesIO()
    PIL.Image.fromarray(pixels).save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()


def checked_difference(theirs: Any, ours: Any) -> float:
    """Give the largest difference of two sets of values. It raises unless they agree to four digits."""
    got = np.asarray(theirs, float).reshape(-1)
    expected = np.asarray(ours, float).reshape(-1)
    difference = float(np.abs(got - expected).max()) if got.shape == expected.shape else np.inf
    if not difference <= _TOLERANCE * max(1, np.abs(expected).max()):
        raise SparkdlError(
            f"The export differs from the run by {difference:.2g}, so nothing was written. "
            "A model that draws random numbers in evaluation mode, or branches on its inputs' values, can cause that."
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
