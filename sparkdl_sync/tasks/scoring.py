"""Applies an exported model to rows, in whatever process asks. Each process builds a model once."""

from __future__ import annotations

import contextlib
import io
import itertools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from sparkdl_sync.data.images.decode import UnreadableImageError
from sparkdl_sync.data.ingest.index.file import Unreadable
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.runs.model_card import Exported
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.tasks import row_errors
from sparkdl_sync.tasks.export import build_model, config_of, subject_of
from sparkdl_sync.tasks.images.inference import streamlined
from sparkdl_sync.tasks.inputs import Pictures
from sparkdl_sync.tasks.own.custom import task_for

_ROWS_AT_ONCE = 1024
_MODELS_KEPT = 2
# On a CPU, few enough that a layer's outputs stay in its cache.
_PIXELS_AT_ONCE = {"cpu": 8 * 224**2, "cuda": 64 * 224**2}
_scorers: dict[tuple[str, str], Scorer] = {}
_building = threading.Lock()


# What became of a row: its values, why it could not be read, or what a user's code raised.
_Outcome = list[float] | Unreadable | Exception


class Score(NamedTuple):
    values: list[float] | None  # each class's probability, or a regression's outputs
    error: str | None = None


def scorer(exported: Exported, device: str, threads: int) -> Scorer:
    """On a CPU the threads compute, and beside a GPU they decode."""
    with _building, _without_tf32():
        torch.set_num_threads(threads if device == "cpu" else 1)
        if (exported.key, device) not in _scorers:
            while len(_scorers) >= _MODELS_KEPT:
                del _scorers[next(iter(_scorers))]
            _scorers[exported.key, device] = Scorer(exported, torch.device(device), 0 if device == "cpu" else threads)
        return _scorers[exported.key, device]


class Scorer:
    def __init__(self, exported: Exported, device: torch.device, decoding_threads: int = 0) -> None:
        subject = subject_of(exported)
        model = build_model(exported).to(device)
        self._task = task_for(config_of(exported), subject, device)
        self._device = device
        self._table = subject.table
        self._model = model
        self._at_once = _ROWS_AT_ONCE
        if not subject.table:
            size = self._side = exported.card["preprocessing"]["size"]
            self._at_once = min(max(_PIXELS_AT_ONCE[device.type] // size**2, 1), 64)
        if not subject.parts:
            example = torch.linspace(-2, 2, size * size * 3, device=device).view(1, size, size, 3).permute(0, 3, 1, 2)
            self._model = streamlined(model, example)
        else:
            row_errors.check_lookups(model)
        self._is_users = subject.parts is not None
        self._good_row: Any = None  # The last that was scored. It shows later whether the model still works.
        self._decoders = ThreadPoolExecutor(decoding_threads) if decoding_threads and not subject.table else None
        self._load = self._task.inputs.loader(0, training=False)

    def score(self, rows: Sequence[Any]) -> list[Score]:
        """Score rows, each an image's bytes or an array of features.

        A row that cannot be read, or on which a user's model or transform raises, gets a reason.
        If the model works on no row at all, that raises.
        """
        parts = [rows[start : start + self._at_once] for start in range(0, len(rows), self._at_once)]
        with _without_tf32():
            outcomes = [outcome for loaded in self._loaded(parts) for outcome in self._outcomes(loaded)]
            errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
            has_scored = any(isinstance(outcome, list) for outcome in outcomes)
            if errors and not has_scored and not self._works():
                raise SparkdlError(f"No row could be scored. {row_errors.reason(errors[0])}") from errors[0]
        return list(map(_as_score, outcomes))

    def _loaded(self, parts: list[Sequence[Any]]) -> Iterator[list[Any]]:
        """Any decoding threads work on the next part while the model has this one."""
        apply = self._decoders.map if self._decoders else map
        started = (apply(self._one, part) for part in [*parts, []])
        for current, _ in itertools.pairwise(started):
            yield list(current)

    def _outcomes(self, loaded: list[Any]) -> list[_Outcome]:
        readable = [row for row in loaded if not isinstance(row, Unreadable)]
        if not readable:
            return list(loaded)
        results = row_errors.apply_by_halves(self._values, readable) if self._is_users else self._values(readable)
        for row, result in zip(readable, results, strict=True):
            if not isinstance(result, Exception):
                self._good_row = row
        remaining = iter(results)
        return [row if isinstance(row, Unreadable) else next(remaining) for row in loaded]

    def _values(self, rows: Sequence[Any]) -> list[list[float]]:
        joined: Any = Pictures(row[0] for row in rows) if isinstance(rows[0], Pictures) else torch.cat(list(rows))
        if self._table:
            joined = self._task.inputs.of_numbers(joined, training=False)
        with torch.no_grad():
            outputs = self._task.outputs(self._model, (joined, None, 0))
        probabilities = self._task.probabilities(outputs)
        values: list[list[float]] = (
            outputs.reshape(len(rows), -1) if probabilities is None else probabilities
        ).tolist()
        if len(values) != len(rows):
            raise ValueError(f"there are {len(values)} outputs for {len(rows)} rows")
        return values

    def _works(self) -> bool:
        """Tell a broken model from a partition that has only bad rows, by a known row or by made-up ones."""
        if self._good_row is not None:
            trials = [self._good_row]
        elif self._table:
            trials = [self._one([value] * self._table.width) for value in (0, 1)]
        else:
            buffer = io.BytesIO()
            Image.new("RGB", (self._side, self._side), "grey").save(buffer, "PNG")
            trials = [self._one(buffer.getvalue())]
        return any(isinstance(row_errors.apply_by_halves(self._values, [row])[0], list) for row in trials)

    def _one(self, row: Any) -> Any:
        if row is None or isinstance(row, Unreadable):
            return row if row is not None else Unreadable("a feature is null" if self._table else "the image is null")
        if self._table:
            numbers = np.array(row, np.float32)
            if numbers.shape != (self._table.width,):
                return Unreadable(f"it has {numbers.size} features, and the model takes {self._table.width}")
            return (
                torch.from_numpy(numbers)[None]
                if np.isfinite(numbers).all()
                else Unreadable("a feature is null or not finite")
            )
        try:
            return self._load(MicroBatch(0, 0, 0, np.zeros(1, np.int64), ()), [bytes(row)])
        except UnreadableImageError as error:
            return Unreadable(str(error))


def _as_score(outcome: _Outcome) -> Score:
    if isinstance(outcome, Unreadable):
        return Score(None, outcome.reason)
    if isinstance(outcome, Exception):
        return Score(None, row_errors.reason(outcome))
    return Score(outcome)


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Keep cuDNN from rounding float32 to three digits. The process is Spark's, so the setting is put back."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
