"""Ties a model's weights to the code that they were trained with. Its rows are made up, so no user's row is kept."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkdl_sync.columns.encoder import Loading, Transforms
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.schema import Image
from sparkdl_sync.console import some
from sparkdl_sync.dataset.loader import InputEncoder
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.computation import Computation
from sparkdl_sync.formats.model_card import ModelCall, ModelCard
from sparkdl_sync.recipes.custom.forward import apply_model
from sparkdl_sync.recipes.custom.identity.recording import recorded, with_fixed_weights
from sparkdl_sync.tasks.outputs import main_output

_ROWS = 3


def scoring_computation(
    inputs: Schema,
    call: ModelCall,
    files: Mapping[str, bytes],
    image: Image,
    model: nn.Module,
    transform: Callable[..., Any] | None,
) -> Computation:
    fixed = with_fixed_weights(model).eval()

    def score() -> Iterator[tuple[str, Iterable[Tensor]]]:
        encoder = InputEncoder(inputs, call, Loading(torch.device("cpu"), files, image, Transforms(None, transform)))
        rows = inputs.read(inputs.made_up(_ROWS))[0]
        loaded = encoder.loaded(rows, np.arange(_ROWS))
        with torch.no_grad():
            outputs = main_output(apply_model(call, fixed, encoder.finish(loaded, training=False)))
        yield "the outputs", [outputs]

    return recorded(fixed, {"transform": transform}, score).for_storage()


def require_same_scoring(
    card: ModelCard,
    files: Mapping[str, bytes],
    model: nn.Module,
    transform: Callable[..., Any] | None,
    *,
    is_given: bool,
) -> None:
    """Refuse other code for a model's weights. Whoever gives the code vouches for the branches that few rows miss."""
    if card.computation is None or (card.preprocessing.transform and transform is None):
        return
    now = scoring_computation(card.inputs, card.call, files, card.preprocessing.image_settings(), model, transform)
    if list(card.computation.changes(Computation(results=now.results))):
        raise UsageError(
            "The model's code gives other outputs than when it was trained, so its predictions would be wrong. "
            f"Changed: {some(list(card.computation.changes(now)))}. Restore the code, or train in a new run folder."
        )
    if not is_given and (changed := list(card.computation.changes(now))):
        raise UsageError(
            f"Changed since the model was trained: {some(changed)}. "
            "If no prediction depends on that, give the model: sds.load(run, model=...)."
        )
