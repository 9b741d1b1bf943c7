"""Applies an exported model to rows, in whatever process asks. Each process builds a model once."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparkdl_sync.engine.randomness import seed_generators
from sparkdl_sync.engine.task import call_model
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.recipes.build import build_outputs, forward_of
from sparkdl_sync.recipes.images.inference import with_batch_norms_folded
from sparkdl_sync.recipes.text.model import by_length
from sparkdl_sync.serving import predictions, row_errors
from sparkdl_sync.serving.embeddings import Embedder
from sparkdl_sync.serving.export import build_model, encoder_of, spec_of
from sparkdl_sync.serving.large_models import InStorage, whole
from sparkdl_sync.sources.index.file import Unreadable
from sparkdl_sync.tasks.encoding import UnusableRowError
from sparkdl_sync.tasks.outputs import main_output
from sparkdl_sync.tasks.spec import TaskSpec

_MODELS_KEPT = 2
_scorers: dict[tuple[str, str], Scorer] = {}
_building = threading.Lock()

# What became of a row: its values, why it could not be read, or what a user's code raised.
_Outcome = list[float] | Unreadable | Exception


class Score(NamedTuple):
    values: list[float] | None  # each class's probability, a regression's outputs, or an embedding
    error: str | None = None


def scorer(exported: Exported | InStorage, device: str, threads: int) -> Scorer:
    """Give this process's scorer for a model. On a CPU the threads compute, and beside a GPU they decode."""
    with _building, _without_tf32(torch.device(device)):
        torch.set_num_threads(threads if device == "cpu" else 1)
        if (exported.key, device) not in _scorers:
            while len(_scorers) >= _MODELS_KEPT:
                del _scorers[next(iter(_scorers))]
            _scorers[exported.key, device] = Scorer(
                whole(exported), torch.device(device), 0 if device == "cpu" else threads
            )
        return _scorers[exported.key, device]


class Scorer:
    """An exported model on a device, with its encoder."""

    def __init__(self, exported: Exported, device: torch.device, decoding_threads: int = 0) -> None:
        card = exported.card
        self._device = device
        self._encoder = encoder_of(exported, device)
        spec = spec_of(exported)
        self._model = build_model(exported).to(device)
        self._is_users = card["library"] == "custom"
        if self._is_users:
            row_errors.check_lookups(self._model)
        elif spec.domain == "images" and not card.get("embedding", {}).get("layer"):  # Folding drops named layers.
            self._model = with_batch_norms_folded(self._model, card["preprocessing"]["size"])
        self._apply = _applied(self._model, spec, card, device)
        uses_threads = decoding_threads > 0 and self._encoder.gains_from_threads
        self._decoders = ThreadPoolExecutor(decoding_threads) if uses_threads else None
        self._good_row: Any = None  # The last that was scored. It shows later whether the model still works.

    def score(self, rows: Sequence[Any]) -> list[Score]:
        """Score rows, each an image's bytes, an array of features, or a dict of typed columns.

        A row that cannot be read, or on which a user's model or transform raises, gets a reason.
        If the model works on no row at all, that raises.
        """
        size = self._encoder.rows_at_once
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        with _without_tf32(self._device):
            outcomes = [outcome for loaded in self._loaded(batches) for outcome in self._outcomes(loaded)]
            errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
            has_scored = any(isinstance(outcome, list) for outcome in outcomes)
            if errors and not has_scored and not self._works():
                raise SparkdlError(f"No row could be scored. {row_errors.reason(errors[0])}") from errors[0]
        return list(map(_as_score, outcomes))

    def _loaded(self, batches: list[Sequence[Any]]) -> Iterator[list[Any]]:
        """Load the batches in turn. Any decoding threads work on the next while the model has this one."""
        apply = self._decoders.map if self._decoders else map
        started = (apply(self._load, batch) for batch in [*batches, []])
        for current, _ in itertools.pairwise(started):
            yield list(current)

    def _load(self, row: Any) -> Any:
        try:
            return row if isinstance(row, Unreadable) else self._encoder.load_row(row)
        except UnusableRowError as error:
            return Unreadable(str(error))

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

    def inputs(self, rows: Sequence[Any]) -> Any:
        """Give what the model gets for one batch of sound rows."""
        return self._finished(list(map(self._encoder.load_row, rows)))

    @torch.no_grad()
    def values(self, rows: Sequence[Any]) -> Tensor:
        """Give the values of one batch of sound rows."""
        return self._apply(self.inputs(rows))

    def _finished(self, loaded: Sequence[Any]) -> Any:
        if self._is_users:
            seed_generators(0)
        return self._encoder.finish(self._encoder.join_rows(loaded), training=False)

    @torch.no_grad()
    def _values(self, rows: Sequence[Any]) -> list[list[float]]:
        values: list[list[float]] = self._apply(self._finished(rows)).tolist()
        if len(values) != len(rows):
            raise ValueError(f"there are {len(values)} outputs for {len(rows)} rows")
        return values

    def _works(self) -> bool:
        """Tell a broken model from a partition that has only bad rows, by a known row or by made-up ones."""
        trials = self._encoder.made_up_rows() if self._good_row is None else [self._good_row]
        return any(isinstance(row_errors.apply_by_halves(self._values, [row])[0], list) for row in trials)


def _applied(model: nn.Module, spec: TaskSpec, card: dict[str, Any], device: torch.device) -> Callable[[Any], Tensor]:
    """Give the function from a batch's inputs to each row's values."""
    forward = forward_of(spec)
    if not predictions.is_embedding(card):
        outputs = build_outputs(spec, device)
        return lambda inputs: outputs.predict(main_output(forward(model, inputs)))
    layer = card["embedding"]["layer"]
    if spec.domain == "text":
        return functools.partial(by_length, Embedder(model, call_model, layer))
    return Embedder(model, forward, layer)


def _as_score(outcome: _Outcome) -> Score:
    if isinstance(outcome, Unreadable):
        return Score(None, outcome.reason)
    if isinstance(outcome, Exception):
        return Score(None, row_errors.reason(outcome))
    return Score(outcome)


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
