"""Applies an exported model to Arrow batches of a user's cells. Every way of scoring goes through this."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.arrays import Problems
from sparkdl_sync.columns.column import Cells
from sparkdl_sync.columns.encoder import Rows
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.dataset.loader import InputEncoder
from sparkdl_sync.dataset.reader import taken
from sparkdl_sync.engine.batch import twice
from sparkdl_sync.engine.randomness import seed_generators
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.images.decode import UnreadableImageError
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.serving import row_errors
from sparkdl_sync.serving.export import build_model, loading_of, spec_of
from sparkdl_sync.serving.generation import Generator
from sparkdl_sync.serving.large_models import InStorage, whole
from sparkdl_sync.serving.results import results_of
from sparkdl_sync.tasks.outputs import main_output, math_of
from sparkdl_sync.torch_private import tensors_in

_MODELS_KEPT = 2
# So many rows are read at once, and their results held, unless they have images.
_ROWS_IN_A_WINDOW = 1024
_MADE_UP_ROWS = 4
_predictors: dict[tuple[str, str], Predictor | Generator] = {}
_building = threading.Lock()


class _Window(NamedTuple):
    """Some rows, ready for the model."""

    size: int
    rows: Rows
    problems: Problems
    batches: list[tuple[list[int], Any]]  # the numbers of some sound rows, and what was loaded of them


def predictor(exported: Exported | InStorage, device: str, threads: int) -> Predictor | Generator:
    """Give this process's predictor for a model. On a CPU the threads compute, and beside a GPU they decode."""
    with _building, _without_tf32(torch.device(device)):
        torch.set_num_threads(threads if device == "cpu" else 1)
        if (exported.key, device) not in _predictors:
            while len(_predictors) >= _MODELS_KEPT:
                del _predictors[next(iter(_predictors))]
            model = whole(exported)
            _predictors[exported.key, device] = (
                Generator(model, torch.device(device))
                if model.card.schema.is_chat
                else Predictor(model, torch.device(device), 0 if device == "cpu" else threads)
            )
        return _predictors[exported.key, device]


class Predictor:
    """An exported model on a device, with its columns' rules."""

    def __init__(self, exported: Exported, device: torch.device, loading_threads: int = 0) -> None:
        self._card = card = exported.card
        self._device = device
        self._loader = InputEncoder(card.inputs, card.call, loading_of(exported, device))
        self._first_stage = self._loader.loader(0, training=False)
        self._threads = loading_threads
        self._is_trusted = exported.recipe.trusts_model
        self._model = exported.recipe.for_scoring(build_model(exported).to(device), card)
        if not self._is_trusted:
            row_errors.check_lookups(self._model)
        self._apply = _applied(self._model, exported, device)
        if card.call.needs_two_rows:
            self._apply = functools.partial(_with_two_rows, self._apply)
        self._good_row: Rows | None = None  # The last that was scored. It shows later whether the model still works.

    def __call__(self, cells: Cells, inputs: Schema | None = None) -> pa.Table:
        """Give the card's `results` for one batch."""
        return pa.Table.from_batches(list(self.predict([cells], inputs)), self._card.results)

    def predict(self, batches: Iterable[Cells], inputs: Schema | None = None) -> Iterator[pa.RecordBatch]:
        """Yield the card's `results` for each row, in order and a few rows at a time.

        `inputs` are the card's, where they are read from other columns.
        A row that cannot be read, or on which a user's model or transform raises, gets a reason.
        If the model works on no row at all, that raises.
        """
        size = self._loader.rows_at_once if self._card.inputs.image else _ROWS_IN_A_WINDOW
        windows = (
            {source: own.slice(start, size) for source, own in cells.items()}
            for cells in batches
            for start in range(0, len(next(iter(cells.values()))), size)
        )
        for window in _ahead(functools.partial(self._window, inputs or self._card.inputs), windows, self._threads):
            with _without_tf32(self._device):
                results = self._results(window)
            yield results

    def inputs(self, cells: Cells) -> Any:
        """Give what the model gets for one batch of sound rows."""
        return self._finished(self._loaded(self._card.inputs.read(cells)[0]))

    @torch.no_grad()
    def values(self, cells: Cells) -> Tensor:
        """Give the values of one batch of sound rows."""
        return self._apply(self.inputs(cells))

    def _window(self, inputs: Schema, cells: Cells) -> _Window:
        size = len(next(iter(cells.values())))
        rows, problems = inputs.read(cells)
        if self._card.call.takes_integers:
            problems = _fractions(rows) | problems
        # A user's model may heed padding, so its rows share a batch only with those of their own lengths.
        lengths = [] if self._is_trusted else self._loader.lengths(rows)
        groups = defaultdict(list)
        for row in range(size):
            if row not in problems:
                groups[tuple(own[row] for own in lengths)].append(row)
        # Each batch starts from the same seed, so a row that is alone in one always gets the same draws.
        most = 1 if self._card.call.is_random else self._loader.rows_at_once
        batches = [group[start : start + most] for group in groups.values() for start in range(0, len(group), most)]
        return _Window(
            size, rows, problems, [pair for batch in batches for pair in self._readable(rows, batch, problems)]
        )

    def _readable(self, rows: Rows, numbers: list[int], problems: Problems) -> list[tuple[list[int], Any]]:
        """Load some rows. Those whose image cannot be decoded are found by halves, and join the `problems`."""
        try:
            return [(numbers, self._loaded(taken(rows, numbers)))]
        except UnreadableImageError as error:
            if len(numbers) == 1:
                problems[numbers[0]] = str(error)
                return []
        middle = len(numbers) // 2
        return self._readable(rows, numbers[:middle], problems) + self._readable(rows, numbers[middle:], problems)

    def _results(self, window: _Window) -> pa.RecordBatch:
        outcomes: dict[int, NDArray[Any] | Exception] = {}
        for numbers, loaded in window.batches:

            def apply(some: Sequence[int], numbers: list[int] = numbers, loaded: Any = loaded) -> list[NDArray[Any]]:
                return self._values(loaded if some is numbers else self._loaded(taken(window.rows, some)), len(some))

            results = apply(numbers) if self._is_trusted else row_errors.apply_by_halves(apply, numbers)
            outcomes.update(zip(numbers, results, strict=True))
        values = {row: outcome for row, outcome in outcomes.items() if not isinstance(outcome, Exception)}
        errors = {row: outcome for row, outcome in outcomes.items() if isinstance(outcome, Exception)}
        if values:
            self._good_row = taken(window.rows, [next(iter(values))])
        elif errors and not self._works():
            first = next(iter(errors.values()))
            raise SparkdlError(f"No row could be scored. {row_errors.reason(first)}") from first
        problems = window.problems | {row: row_errors.reason(error) for row, error in errors.items()}
        return results_of(self._card, window.size, values, problems)

    def _loaded(self, rows: Rows) -> Any:
        size = len(next(iter(rows.values())))
        return self._first_stage(MicroBatch(0, 0, 0, np.arange(size), ()), rows)

    def _finished(self, loaded: Any) -> Any:
        if not self._is_trusted:
            seed_generators(0)
        return self._loader.finish(loaded, training=False)

    @torch.no_grad()
    def _values(self, loaded: Any, rows: int) -> list[NDArray[Any]]:
        values = self._apply(self._finished(loaded)).cpu().numpy()
        if len(values) != rows:
            raise ValueError(f"there are {len(values)} outputs for {rows} rows")
        return list(values)

    def _works(self) -> bool:
        """Tell a broken model from a partition that has only bad rows, by a known row or by made-up ones."""
        inputs = self._card.inputs
        rows = self._good_row or inputs.read(inputs.made_up(_MADE_UP_ROWS))[0]

        def apply(some: Sequence[int]) -> list[NDArray[Any]]:
            return self._values(self._loaded(taken(rows, some)), len(some))

        outcomes = row_errors.apply_by_halves(apply, range(1 if self._good_row else _MADE_UP_ROWS))
        return not all(isinstance(outcome, Exception) for outcome in outcomes)


def _ahead(load: Callable[[Cells], _Window], windows: Iterable[Cells], threads: int) -> Iterator[_Window]:
    """Load windows in turn. Any threads work on the next ones while the model has this one."""
    if not threads:
        yield from map(load, windows)
        return
    with ThreadPoolExecutor(threads) as pool:
        started: deque[Any] = deque()
        for cells in windows:
            started.append(pool.submit(load, cells))
            if len(started) > threads:
                yield started.popleft().result()
        yield from (future.result() for future in started)


def _fractions(rows: Rows) -> Problems:
    problems: Problems = {}
    for stored in rows.values():
        is_list = arrays.is_list(stored.type)
        owners = arrays.owners_of(arrays.lengths_of(stored)) if is_list else np.arange(len(stored))
        numbers = (stored.flatten() if is_list else stored).to_numpy(zero_copy_only=False)
        problems |= dict.fromkeys(owners[numbers % 1 > 0].tolist(), "a feature is not a whole number")
    return problems


def _applied(model: nn.Module, exported: Exported, device: torch.device) -> Callable[[Any], Tensor]:
    """Give the function from a batch's inputs to each row's values."""
    recipe = exported.recipe
    spec = spec_of(exported)
    if exported.card.embedding:
        return recipe.embedder(model, spec, exported.card.embedding.layer)
    forward = recipe.forward(spec)
    math = math_of(exported.card.outputs, device)
    return lambda inputs: math.predict(main_output(forward(model, inputs)))


def _with_two_rows(apply: Callable[[Any], Tensor], inputs: Any) -> Tensor:
    return apply(twice(inputs))[:1] if len(tensors_in(inputs)[0]) == 1 else apply(inputs)


@contextlib.contextmanager
def _without_tf32(device: torch.device) -> Iterator[None]:
    """Keep cuDNN from rounding float32 to three digits. The process is not ours, so its settings are put back."""
    cudnn = torch.backends.cudnn
    with contextlib.ExitStack() as stack:

        def change(owner: object, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if device.type == "cuda":
            # torch refuses to read its older switch while the newer ones disagree with it. A model may read it,
            # through `cudnn.flags`, so the newer ones are changed only where the older one is not enough.
            with contextlib.suppress(RuntimeError):
                change(cudnn, "allow_tf32", False)
            for layers in (getattr(cudnn, "conv", None), getattr(cudnn, "rnn", None)):
                if getattr(layers, "fp32_precision", None) == "tf32":
                    change(layers, "fp32_precision", "ieee")
        yield
